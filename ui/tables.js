// The three lists: allocations, the queue and actors.

import { get } from "./api.js";
import { byId, setText } from "./dom.js";
import * as format from "./format.js";
import { now, store } from "./store.js";
import { Table } from "./table.js";

const QUEUE_STEP = 100;
const MOST_QUEUE = 1000;
const NOTHING_YET = "Nothing has run yet. Try:  wharf submit -- sleep 60";

/** @param {Schema["Allocation"]} allocation */
const command = ({ containers }) => (containers[0] ? format.command(containers[0].command) : "(no containers)");

/** @param {Schema["Allocation"]} allocation */
function age({ submitted_at, granted_at, ended_at }) {
  return format.duration((ended_at ? Date.parse(ended_at) : now()) - Date.parse(granted_at ?? submitted_at));
}

/** @param {Schema["Allocation"]} allocation */
function remarks({ waiting, requeues, containers, outcome }) {
  const restarts = containers.reduce((sum, container) => sum + container.restarts, 0);
  const failure = format.hasFailed(outcome) && outcome?.message;
  const all = [requeues && `preempted ${requeues}×`, restarts && `restarted ${restarts}×`, waiting?.reason, failure];
  return all.filter(Boolean).join(", ");
}

/**
 * @param {string} title
 * @param {"cpu" | "memory_bytes"} resource
 * @param {(amount: number) => string} print
 * @param {string} width
 * @returns {import("./table.js").Column<Schema["Allocation"]>}
 */
const useColumn = (title, resource, print, width) => ({
  title,
  width,
  text: ({ usage, resources }) => [usage && print(usage[resource]), resources[resource] && print(resources[resource])].filter(Boolean).join(" of "),
  style: (row) => row.class,
  meter: ({ usage, resources }) => (usage && resources[resource] ? usage[resource] / resources[resource] : null),
});

/** @type {import("./table.js").Column<{class: string}>} */
const CLASS = { title: "Class", width: "88px", text: (row) => row.class, style: (row) => `toned ${row.class}` };

/** @type {import("./table.js").Column<Schema["Allocation"]>[]} */
const ALLOCATIONS = [
  { title: "ID", width: "minmax(48px, 0.3fr)", text: (row) => row.id },
  { title: "Name", width: "minmax(84px, 0.7fr)", text: format.name },
  { title: "State", width: "96px", text: (row) => format.status(row)[0], style: (row) => `pill ${format.status(row)[1]}` },
  CLASS,
  { title: "Owner", minor: true, width: "minmax(48px, 0.4fr)", text: (row) => row.owner },
  useColumn("CPU", "cpu", format.cores, "74px"),
  useColumn("Memory", "memory_bytes", format.size, "136px"),
  { title: "Time", width: "58px", text: age },
  { title: "Command", width: "minmax(70px, 1.6fr)", text: command, style: () => "code" },
  { title: "Remarks", minor: true, width: "minmax(60px, 1.6fr)", text: remarks, style: () => "quiet" },
];

/** @type {import("./table.js").Column<Schema["QueueRow"]>[]} */
const QUEUE = [
  { title: "Place", width: "40px", text: (row) => String(row.position) },
  { title: "ID", width: "minmax(52px, 0.3fr)", text: (row) => (row.tasks > 1 ? row.application : row.id) },
  { title: "Name or command", width: "minmax(90px, 1fr)", text: (row) => row.name ?? format.command(row.command) },
  CLASS,
  { title: "Owner", minor: true, width: "minmax(48px, 0.3fr)", text: (row) => row.owner },
  { title: "Asks for", width: "minmax(130px, 0.7fr)", text: (row) => (row.tasks > 1 ? `${format.count(row.tasks)} × ` : "") + format.resources(row.resources) },
  { title: "Waited", width: "58px", text: (row) => format.duration(now() - Date.parse(row.submitted_at)) },
  { title: "Starts", width: "110px", text: (row) => format.estimate(row.waiting) },
  { title: "Why it waits", width: "minmax(130px, 2fr)", text: (row) => row.waiting.reason },
];

/** @type {import("./table.js").Column<Schema["ActorStatus"]>[]} */
const ACTORS = [
  { title: "Actor", width: "320px", text: (row) => row.name },
  { title: "Kind", width: "140px", text: (row) => row.kind },
  { title: "Restarts", width: "1fr", text: (row) => String(row.restarts), style: (row) => (row.restarts ? "pill bad" : "quiet") },
];

/** @type {Record<string, (row: Schema["Allocation"]) => boolean>} */
const SELECTIONS = {
  all: () => true,
  live: (row) => row.state !== "released",
  granted: (row) => row.state !== "released" && row.state !== "queued",
  failed: (row) => format.hasFailed(row.outcome),
};

/** @typedef {"allocations" | "queue" | "actors"} Tab */

export class Lists {
  /** @type {Tab} */
  #tab = "allocations";
  /** @type {Schema["QueueRow"][]} */
  #queue = [];
  /** @type {Schema["ActorStatus"][]} */
  #actors = [];
  /** @type {HTMLInputElement} */
  #filter = byId("filter");
  /** @type {HTMLSelectElement} */
  #show = byId("show");
  /** What the filter searches. Records are replaced and never changed, so it can be kept. @type {WeakMap<object, string>} */
  #words = new WeakMap();

  /**
   * @param {boolean} admin
   * @param {(id: string) => void} open
   * @param {() => void} wantRefresh
   */
  constructor(admin, open, wantRefresh) {
    /** @type {Tab[]} */
    this.tabs = admin ? ["allocations", "queue", "actors"] : ["allocations", "queue"];
    this.wantRefresh = wantRefresh;
    this.tables = {
      allocations: new Table(byId("allocations"), ALLOCATIONS, (row) => row.id, open),
      queue: new Table(byId("queue"), QUEUE, (row) => row.id, open),
      actors: new Table(byId("actors"), ACTORS, (row) => row.name),
    };
    byId("tab-actors").hidden = byId("actors").hidden = !admin;
    for (const tab of this.tabs) byId(`tab-${tab}`).addEventListener("click", () => this.select(tab));
    for (const control of [this.#filter, this.#show]) control.addEventListener("input", () => this.draw());
    this.#filter.addEventListener("keydown", (event) => ["Enter", "ArrowDown"].includes(event.key) && this.focus());
    this.select("allocations");
  }

  /** @param {Tab} chosen */
  select(chosen) {
    if (chosen !== this.#tab) this.#filter.value = "";
    this.#tab = chosen;
    for (const tab of this.tabs) {
      byId(`tab-${tab}`).ariaSelected = String(tab === chosen);
      byId(tab).hidden = tab !== chosen;
    }
    this.#show.hidden = chosen !== "allocations";
    this.draw();
    this.wantRefresh();
  }

  focus() {
    this.tables[this.#tab].focus();
  }

  get idsInSight() {
    return this.#tab === "allocations" ? this.tables.allocations.inSight.map((row) => row.id) : [];
  }

  /** Estimates cost the scheduler time, so the queue is read only while it is shown, and only as far as it is scrolled. */
  async refresh() {
    const limit = this.#filter.value ? MOST_QUEUE : Math.min(this.tables.queue.first + QUEUE_STEP, MOST_QUEUE);
    if (this.#tab === "queue") this.#queue = (await get(`/v1/queue?limit=${limit}`)).requests;
    if (this.#tab === "actors") this.#actors = await get("/v1/actors");
  }

  /**
   * @template {object} Row
   * @param {Row[]} rows
   * @param {(row: Row) => unknown[]} fields
   */
  #matching(rows, fields) {
    const wanted = this.#filter.value.toLowerCase().split(/\s+/).filter(Boolean);
    if (wanted.length === 0) return rows;
    return rows.filter((row) => {
      const words = this.#words.get(row) ?? fields(row).join(" ").toLowerCase();
      this.#words.set(row, words);
      return wanted.every((word) => words.includes(word));
    });
  }

  draw() {
    const [waiting, filtered] = [store.node?.queue.length ?? 0, this.#filter.value && "Nothing matches the filter."];
    setText(byId("tab-allocations").children[0], format.count(store.ordered.length));
    setText(byId("tab-queue").children[0], format.count(waiting));
    let note = "";
    if (this.#tab === "allocations") {
      const show = this.#show.value;
      const kept = store.ordered.filter(SELECTIONS[show]);
      const rows = this.#matching(kept, (row) => [row.id, format.name(row), row.application, format.status(row)[0], row.class, row.owner, command(row), ...row.tags]);
      this.tables.allocations.show(rows, filtered || (store.ordered.length ? `No ${show} allocations.` : NOTHING_YET));
      if (rows.length < store.ordered.length) note = `${format.count(rows.length)} shown`;
    } else if (this.#tab === "queue") {
      const rows = this.#matching(this.#queue, (row) => [row.id, row.application, row.name, row.class, row.owner, format.command(row.command), row.waiting.reason]);
      this.tables.queue.show(rows, filtered || (waiting ? "Only other users' work is waiting." : "Nothing is waiting."));
      if (this.#queue.length === MOST_QUEUE) note = `The first ${format.count(MOST_QUEUE)}`;
    } else {
      const rows = this.#matching(this.#actors, (row) => [row.name, row.kind]);
      this.tables.actors.show(rows.toSorted((a, b) => b.restarts - a.restarts), filtered);
    }
    setText(byId("list-note"), note);
  }
}
