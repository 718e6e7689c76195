// The panel of one allocation: its facts, containers, events and output, and the buttons that act on it.

import { act, confirm } from "./actions.js";
import { byId, element, setChildren, setText } from "./dom.js";
import * as format from "./format.js";
import { followLog } from "./logs.js";
import { store } from "./store.js";

const MOST_CONTAINERS = 100;

/** @param {Schema["Allocation"]} it */
function facts(it) {
  const time = (/** @type {string | null | undefined} */ at) => at && new Date(at).toLocaleString("sv");
  const { usage, waiting } = it;
  const all = {
    "Waits because": waiting?.reason,
    Starts: waiting && format.estimate(waiting),
    Outcome: it.outcome?.message,
    Class: [it.class, it.reusable && "reusable", it.constraints.long_lived && "long-lived", it.priority && `priority ${it.priority}`].filter(Boolean).join(", "),
    Resources: format.resources(it.resources),
    "In use": usage && `${format.cores(usage.cpu)} CPU, ${format.size(usage.memory_bytes)}` + (usage.cache_bytes ? `, and ${format.size(usage.cache_bytes)} of cache` : ""),
    Owner: it.owner,
    Application: it.application,
    Item: it.item && format.text(it.item),
    Tags: it.tags.join(", "),
    Lease: it.lease_seconds && format.duration(it.lease_seconds * 1000),
    Preempted: it.requeues && `${it.requeues}×`,
    Submitted: time(it.submitted_at),
    Granted: time(it.granted_at),
    Ended: time(it.ended_at),
  };
  return Object.entries(all).flatMap(([name, value]) => (value ? [element("dt", "", name), element("dd", "", value)] : []));
}

/** @param {Schema["Container"]} it */
function container(it) {
  const [word, tone] = format.status(it);
  const notes = [it.pid && `pid ${it.pid}`, it.restarts && `restarted ${it.restarts}×`, it.attached && "output goes to its client", it.detail];
  const heading = [element("b", "", it.name), element("span", `pill ${tone}`, word), element("span", "quiet", notes.filter(Boolean).join(", "))];
  return element("li", "", element("div", "bar", ...heading), element("code", "", format.command(it.command)));
}

/** @param {Schema["Event"]} it */
function event(it) {
  const why = it.message ?? it.outcome?.message;
  const what = element("span", "", `${it.container ?? "allocation"} ${it.state}`, why && element("span", "quiet", `: ${why}`));
  return element("li", "", element("time", "quiet", format.clock(Date.parse(it.time))), what);
}

export class Detail {
  /** @type {string | null} */
  id = null;
  #log = new AbortController();

  constructor() {
    byId("pause").addEventListener("click", () => this.pause());
    byId("stop").addEventListener("click", () => this.stop());
    byId("stop-application").addEventListener("click", () => this.#stopApplication());
  }

  get #allocation() {
    return store.allocations.get(this.id ?? "");
  }

  get #path() {
    return `/v1/allocations/${encodeURIComponent(this.id ?? "")}`;
  }

  /** @param {string | null} id */
  show(id) {
    this.id = id;
    this.#log.abort();
    this.#log = new AbortController();
    if (id) followLog(id, () => (this.#allocation?.containers.length ?? 0) > 1, this.#log.signal);
    this.draw();
  }

  pause() {
    if (!byId("pause").hidden) act("POST", `${this.#path}/${this.#allocation?.state === "paused" ? "resume" : "pause"}`);
  }

  async stop() {
    const [path, effect] = [this.#path, "Its processes get TERM, and KILL if they outlast their grace."];
    if (!byId("stop").hidden && (await confirm(`Stop ${byId("detail-title").textContent}?`, effect, "Stop"))) act("DELETE", path);
  }

  async #stopApplication() {
    const id = this.#allocation?.application;
    if (await confirm(`Stop ${id}?`, "All of its allocations end, running or queued.", "Stop all")) act("DELETE", `/v1/applications/${id}`);
  }

  draw() {
    const it = this.#allocation;
    byId("detail").hidden = !it;
    byId("pause").hidden = it?.state !== "active" && it?.state !== "paused";
    byId("stop").hidden = !it || it.state === "released";
    if (!it) return;
    const [word, tone] = format.status(it);
    setText(byId("detail-title"), `${it.id} ${format.name(it)}`.trim());
    setText(byId("detail-state"), word);
    byId("detail-state").className = `pill ${tone}`;
    setText(byId("pause"), it.state === "paused" ? "Resume" : "Pause");
    setText(byId("stop-application"), `Stop all of ${it.application}`);
    byId("stop-application").hidden = it.state === "released" || (it.index == null && it.application === `app-${it.id}`);
    setChildren(byId("facts"), facts(it));
    const containers = it.containers.toSorted((a, b) => Number(a.state === "finished") - Number(b.state === "finished"));
    const more = containers.length - MOST_CONTAINERS;
    const rest = more > 0 ? [element("li", "quiet", `and ${format.count(more)} more`)] : [];
    setChildren(byId("containers"), containers.length ? [...containers.slice(0, MOST_CONTAINERS).map(container), ...rest] : [element("li", "quiet", "None")]);
    const events = store.events.get(it.id)?.map(event).reverse();
    setChildren(byId("events"), events ?? [element("li", "quiet", "None that the daemon still remembers")]);
  }
}
