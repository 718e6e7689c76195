// What the page knows of the node. Events say which allocations have changed, and only those are read again.

import { get, lines, Refused } from "./api.js";
import { sleep } from "./dom.js";

const PAGE = 1000;
const MOST_LIVE = 50_000;
const MOST_FINISHED = 10_000;
const EVENTS_EACH = 200;
/** Per refresh, so that a watched node that runs thousands of tasks a second is not slowed by it. */
const CALLS = 16;
const ROWS = 2000;
/** Changed allocations this close together are read as one page. */
const NEAR = 25;
const HISTORY_TIME = 3_600_000;

export const store = {
  /** @type {Schema["Node"] | null} */
  node: null,
  /** @type {Schema["LoadSample"][]} */
  samples: [],
  /** @type {Map<string, Schema["Allocation"]>} */
  allocations: new Map(),
  /** Newest first. @type {Schema["Allocation"][]} */
  ordered: [],
  /** By allocation. @type {Map<string, Schema["Event"][]>} */
  events: new Map(),
  /** How far the daemon's clock is ahead of the browser's. */
  skew: 0,
};

/** @type {Set<string>} */
const changed = new Set();
let loaded = false;
/** The stream begins with all the events that the daemon still has, which fill the timeline. */
let cursor = 0;

export const now = () => Date.now() + store.skew;

/** @param {string} query */
async function readPage(query) {
  /** @type {Schema["AllocationPage"]} */
  const page = await get(`/v1/allocations?${query}`);
  for (const allocation of page.allocations) store.allocations.set(allocation.id, allocation);
  return page;
}

async function load() {
  const earlier = [...store.allocations.values()];
  await readPage(`state=released&order=newest&limit=${PAGE}`);
  for (let after = 0, read = 0; read < MOST_LIVE; read += PAGE) {
    const { next } = await readPage(`after=${after}&limit=${PAGE}`);
    if (next == null) break;
    after = next;
  }
  for (const old of earlier) {
    if (old.state !== "released" && store.allocations.get(old.id) === old) changed.add(old.id);
  }
}

/** @param {string} id */
async function readOne(id) {
  try {
    /** @type {Schema["Allocation"]} */
    const allocation = await get(`/v1/allocations/${encodeURIComponent(id)}`);
    store.allocations.set(allocation.id, allocation);
  } catch (error) {
    if (!(error instanceof Refused && error.code === "not_found")) throw error;
    store.allocations.delete(id);
    store.events.delete(id);
  }
}

/**
 * Groups ids into runs that one call can read, highest first. An id from YARN is no number, and stands alone.
 * @param {Iterable<string>} ids
 */
function runs(ids) {
  /** @type {string[][]} */
  const all = [];
  for (const id of [...ids].sort((a, b) => (Number(b) || 0) - (Number(a) || 0))) {
    const run = all.at(-1);
    if (run && Number(run.at(-1)) - Number(id) <= NEAR && Number(run[0]) - Number(id) < PAGE) run.push(id);
    else all.push([id]);
  }
  return all;
}

/** @param {Iterable<string>} ids */
async function readAgain(ids) {
  let rows = 0;
  for (const run of runs(ids).slice(0, CALLS)) {
    if (rows >= ROWS) break;
    rows += run.length;
    // Before the call, so that a change during it is not lost.
    const owed = run.filter((id) => changed.delete(id));
    const [last, first] = [Number(run[0]), Number(run.at(-1))];
    try {
      if (run.length === 1) await readOne(run[0]);
      else {
        const page = await readPage(`state=all&after=${first - 1}&limit=${last - first + 1}`);
        const unmatched = page.allocations.some(({ id }) => !Number(id)) ? run.filter((id) => !store.allocations.has(id)) : [];
        for (const id of unmatched) await readOne(id);
      }
    } catch (error) {
      owed.forEach((id) => changed.add(id));
      throw error;
    }
  }
}

async function readSamples() {
  const since = store.samples.at(-1)?.time;
  /** @type {Schema["LoadHistory"]} */
  const history = await get(`/v1/node/history${since ? `?since=${since}` : ""}`);
  store.skew = Date.parse(history.now) - Date.now();
  store.samples.push(...history.samples);
  while (store.samples.length > 1 && Date.parse(store.samples[1].time) < now() - HISTORY_TIME) store.samples.shift();
}

function order() {
  const byTime = (/** @type {string} */ a, /** @type {string} */ b) => Number(a < b) - Number(a > b);
  const all = [...store.allocations.values()];
  all.sort((a, b) => byTime(a.submitted_at, b.submitted_at) || Number(b.id) - Number(a.id) || 0);
  for (const { id } of all.filter(({ state }) => state === "released").slice(MOST_FINISHED)) {
    store.allocations.delete(id);
    store.events.delete(id);
  }
  store.ordered = all.filter(({ id }) => store.allocations.has(id));
  // What ended before the page could read it is let go, oldest first.
  for (const id of changed) {
    if (changed.size <= MOST_FINISHED) break;
    if (store.allocations.has(id) || store.events.get(id)?.at(-1)?.state !== "released") continue;
    changed.delete(id);
    store.events.delete(id);
  }
}

/** @param {string[]} shown Allocations on the screen, whose use and reasons change without an event. */
export async function refresh(shown) {
  [store.node] = await Promise.all([get("/v1/node"), readSamples()]);
  if (!loaded) {
    await load();
    loaded = true;
  }
  await readAgain(changed);
  await readAgain(shown.filter((id) => store.allocations.get(id)?.state !== "released"));
  order();
}

/** @param {Schema["Event"]} event */
function take(event) {
  if (event.kind === "gap" && cursor > 0) loaded = false;
  cursor = event.id;
  if (!event.allocation) return;
  const id = event.allocation;
  const earlier = store.events.get(id) ?? [];
  if (earlier.push(event) > EVENTS_EACH) earlier.shift();
  store.events.set(id, earlier);
  changed.add(id);
}

/**
 * Follows the events until `signal` ends it, and resumes after any break.
 * @param {AbortSignal} signal
 * @param {() => void} onEvents
 */
export async function follow(signal, onEvents) {
  while (!signal.aborted) {
    try {
      for await (const batch of lines(`/v1/events?after=${cursor}`, signal)) {
        for (const line of batch) if (line.startsWith("data: ")) take(JSON.parse(line.slice("data: ".length)));
        onEvents();
      }
    } catch {
      // `refresh` meets the same failure, and reports it.
    }
    await sleep(1000);
  }
}
