// Allocations over time, packed into lanes, with their preemptions, restarts and failures.

import { byId, element, setChildren, setText } from "./dom.js";
import * as format from "./format.js";
import { store } from "./store.js";

const MOST_GRANTED = 300;
const MOST_QUEUED = 5;
/** With more lanes than this, they are drawn thin and without names. */
const ROOMY_LANES = 14;
/** Between neighbours in a lane, as a share of the period. */
const GAP = 0.008;

/** @typedef {{time: number, state: string}} Change */
/** @typedef {{time: number, kind: string, text: string}} Mark */
/** @typedef {{allocation: Schema["Allocation"], changes: Change[], marks: Mark[]}} Life */

/**
 * The events tell the most, but the daemon keeps only the latest. The record supplies what came before them.
 * @param {Schema["Allocation"]} allocation
 * @returns {Life}
 */
function life(allocation) {
  const events = store.events.get(allocation.id) ?? [];
  const told = events.filter(({ kind, state }) => kind === "allocation" && ["queued", "active", "paused", "released"].includes(state));
  const recorded = Object.entries({ queued: allocation.submitted_at, active: allocation.granted_at, released: allocation.ended_at });
  const before = recorded.flatMap(([state, time]) => (time && (!told[0] || time < told[0].time) ? [{ state, time }] : []));
  const changes = [...before, ...told].map(({ state, time }) => ({ state, time: Date.parse(time) }));

  /** @type {Mark[]} */
  const marks = [];
  for (const { kind, state, outcome, message, container, time } of events) {
    const mark = (/** @type {string} */ kind, /** @type {string} */ text) => marks.push({ time: Date.parse(time), kind, text });
    if (kind === "allocation" && state === "releasing" && outcome?.reason === "preempted") mark("preempted", outcome.message);
    if (kind === "allocation" && state === "paused" && message) mark("preempted", message);
    if (kind === "container" && state === "restarted") mark("restarted", `${container} restarted`);
  }
  if (allocation.ended_at && format.hasFailed(allocation.outcome)) {
    marks.push({ time: Date.parse(allocation.ended_at), kind: "failed", text: allocation.outcome?.message ?? "" });
  }
  return { allocation, changes: changes.filter(({ state }, index) => state !== changes[index - 1]?.state), marks };
}

/**
 * @param {Life} life
 * @param {(time: number) => number} share
 * @param {boolean} chosen
 */
function shapes({ allocation, changes, marks }, share, chosen) {
  const label = `${allocation.id} ${format.name(allocation)}`.trim();
  /** @type {(shape: HTMLElement, time: number, text: string) => HTMLElement} */
  const place = (shape, time, text) => {
    shape.style.left = `${100 * share(time)}%`;
    shape.dataset.id = allocation.id;
    shape.title = `${label}: ${text} at ${format.clock(time)}`;
    return shape;
  };
  const spans = changes.flatMap(({ state, time }, index) => {
    const end = changes[index + 1]?.time ?? Infinity;
    const width = share(end) - share(time);
    if (state === "released" || share(end) === 0 || (state === "queued" && width < GAP / 4)) return [];
    const named = width > 3 * GAP && (state === "active" || changes.length === 1);
    const span = element("div", `span ${state} ${allocation.class}${chosen ? " chosen" : ""}`, named && element("b", "", label));
    span.style.width = `${100 * width}%`;
    return [place(span, time, state)];
  });
  return [...spans, ...marks.filter(({ time }) => share(time) > 0).map(({ time, kind, text }) => place(element("i", `mark ${kind}`), time, text))];
}

/**
 * @param {Period} period
 * @param {string | null} chosen
 */
export function drawTimeline(period, chosen) {
  const share = (/** @type {number} */ time) => Math.min(Math.max((time - period.from) / (period.to - period.from), 0), 1);
  const from = new Date(period.from).toISOString();
  const within = store.ordered.filter(({ ended_at }) => !ended_at || ended_at > from);
  const granted = within.filter(({ granted_at, requeues }) => granted_at || requeues);
  const queued = within.filter(({ state, requeues }) => state === "queued" && !requeues);
  // Live ones first, so that a crowd of short tasks does not push out a service.
  const drawn = [...granted.filter(({ ended_at }) => !ended_at), ...granted.filter(({ ended_at }) => ended_at)].slice(0, MOST_GRANTED);
  const lives = [...drawn, ...queued.slice(-MOST_QUEUED)].map(life).sort((a, b) => a.changes[0].time - b.changes[0].time);

  /** @type {{end: number, row: HTMLElement}[]} */
  const lanes = [];
  for (const each of lives) {
    const { ended_at, id } = each.allocation;
    let lane = lanes.find(({ end }) => end + GAP < share(each.changes[0].time));
    if (!lane) lanes.push((lane = { end: 0, row: element("div", "lane") }));
    lane.end = ended_at ? share(Date.parse(ended_at)) : 1;
    lane.row.append(...shapes(each, share, id === chosen));
  }
  const total = granted.length + queued.length;
  setText(byId("timeline-note"), lives.length < total ? `${format.count(lives.length)} of ${format.count(total)}` : "");
  byId("lanes").classList.toggle("dense", lanes.length > ROOMY_LANES);
  setChildren(byId("lanes"), lanes.length ? lanes.map(({ row }) => row) : [element("p", "empty", "No work in this period.")]);
  setChildren(byId("timeline-axis"), format.ticks(period, 6).map((tick) => element("span", "", tick)));
}
