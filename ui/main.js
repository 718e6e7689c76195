// Signs in, ties the views together, and keeps them fresh.

import { act, confirm } from "./actions.js";
import { Refused, signIn } from "./api.js";
import { drawCapacity } from "./capacity.js";
import { Detail } from "./detail.js";
import { byId, element, setChildren, setText, sleep } from "./dom.js";
import * as format from "./format.js";
import { follow, now, refresh, store } from "./store.js";
import { Lists } from "./tables.js";
import { drawTimeline } from "./timeline.js";

/** The pause between refreshes. An event or a click cuts it down to the shorter. */
const LONGEST_REST = 1000;
const SHORTEST_REST = 250;
const SHORTEST_PERIOD = 20_000;

let wake = () => {};
let following = new AbortController();

/** @param {unknown} error */
function signOut(error) {
  following.abort();
  byId("app").hidden = true;
  byId("signed-out").hidden = false;
  setText(byId("signed-out-why"), error instanceof Error ? error.message : "");
}

/** A browser opens only six connections to a host, so a tab out of sight gives up its stream. */
function followWhileVisible() {
  following.abort();
  following = new AbortController();
  if (!document.hidden && byId("signed-out").hidden) follow(following.signal, () => wake());
}

/**
 * @param {Schema["Node"]} node
 * @param {Schema["Session"]} session
 * @param {string} trouble Why the last refresh failed.
 */
function drawHeader(node, session, trouble) {
  const [word, tone] = trouble ? ["not answering", "bad"] : !node.healthy ? ["unhealthy", "bad"] : node.drain ? ["draining", "notable"] : ["healthy", "good"];
  document.title = `${node.hostname} · Wharf`;
  setText(byId("host"), node.hostname);
  setText(byId("health"), word);
  byId("health").className = `pill ${tone}`;
  const named = Object.keys(node.capacity).filter((name) => !["cpu", "memory_bytes"].includes(name));
  const about = [
    `${format.count(node.guaranteed.allocations + node.opportunistic.allocations)} granted`,
    `${format.count(node.queue.length)} queued`,
    ...named.map((name) => `${node.allocated[name] ?? 0} of ${node.capacity[name]} ${name}`),
    node.isolation,
    node.transient && "transient",
    `version ${node.version}`,
    `signed in as ${session.user}`,
  ];
  setText(byId("about"), about.filter(Boolean).join(" · "));
  byId("drain").hidden = !session.admin;
  setText(byId("drain"), node.drain ? "Admit work" : "Drain");
  const problems = [trouble && `What you see is out of date: ${trouble}`, ...node.problems].filter(Boolean);
  setChildren(byId("notices"), [...problems.map((text) => element("li", "bad", text)), ...node.warnings.map((text) => element("li", "notable", text))]);
}

/**
 * The last `length` milliseconds, less any time before there was something to show.
 * @param {Schema["Node"]} node
 * @param {number} length
 * @returns {Period}
 */
function periodOf(node, length) {
  const earliest = Math.min(Date.parse(node.started_at), Date.parse(store.ordered.at(-1)?.submitted_at ?? node.started_at));
  const to = now();
  return { from: Math.max(to - length, Math.min(earliest, to - SHORTEST_PERIOD)), to };
}

async function toggleDrain() {
  if (store.node?.drain) await act("DELETE", "/v1/drain");
  else if (await confirm("Drain this node?", "It admits and starts no more work. What runs now runs on.", "Drain")) await act("POST", "/v1/drain");
}

function toggleTheme() {
  const { dataset } = document.documentElement;
  const dark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem("wharf-theme", (dataset.theme = dark ? "light" : "dark"));
}

/** @param {Record<string, (() => unknown) | undefined>} keys */
function listenFor(keys) {
  document.addEventListener("keydown", (event) => {
    const typing = event.target instanceof HTMLInputElement || event.target instanceof HTMLSelectElement;
    const taken = event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog[open]");
    if (taken || !keys[event.key] || (typing && event.key !== "Escape")) return;
    event.preventDefault();
    keys[event.key]?.();
  });
}

/** @param {Schema["Session"]} session */
async function run(session) {
  /** @type {HTMLSelectElement} */
  const length = byId("period");
  /** @type {HTMLDialogElement} */
  const help = byId("help");
  const detail = new Detail();
  let trouble = "";

  const draw = () => {
    if (!store.node) return;
    const period = periodOf(store.node, 1000 * Number(length.value));
    byId("app").hidden = false;
    drawHeader(store.node, session, trouble);
    drawCapacity(store.node, period);
    drawTimeline(period, detail.id);
    detail.draw();
    lists.draw();
  };
  const open = (/** @type {string | null} */ id) => {
    detail.show(id);
    if (!id) lists.focus();
    draw();
    wake();
  };
  const lists = new Lists(session.admin, open, () => wake());

  length.addEventListener("input", draw);
  byId("close").addEventListener("click", () => open(null));
  byId("drain").addEventListener("click", toggleDrain);
  byId("theme").addEventListener("click", toggleTheme);
  byId("keys").addEventListener("click", () => help.showModal());
  byId("lanes").addEventListener("pointerup", ({ target }) => {
    const id = target instanceof HTMLElement && target.closest("[data-id]")?.getAttribute("data-id");
    if (id) open(id);
  });
  listenFor({
    ...Object.fromEntries(lists.tabs.map((tab, index) => [index + 1, () => (lists.select(tab), lists.focus())])),
    "/": () => byId("filter").focus(),
    "?": () => help.showModal(),
    p: () => detail.pause(),
    s: () => detail.stop(),
    Escape: () => open(null),
  });
  document.addEventListener("visibilitychange", followWhileVisible);
  followWhileVisible();

  for (;;) {
    const woken = new Promise((resolve) => (wake = () => resolve(null)));
    try {
      if (!document.hidden) await Promise.all([refresh([...lists.idsInSight, ...(detail.id ? [detail.id] : [])]), lists.refresh()]);
      trouble = "";
    } catch (error) {
      if (error instanceof Refused && error.code === "unauthorized") throw new Error("This session has ended.", { cause: error });
      trouble = error instanceof Refused ? error.message : "the daemon can't be reached. If it has restarted, `wharf ui` prints a new link.";
    }
    draw();
    await Promise.all([sleep(SHORTEST_REST), Promise.race([woken, sleep(LONGEST_REST)])]);
  }
}

const theme = localStorage.getItem("wharf-theme");
if (theme) document.documentElement.dataset.theme = theme;
// A new link pasted into this tab differs only in its fragment, which loads nothing by itself.
addEventListener("hashchange", () => location.reload());
signIn().then((session) => session && run(session)).then(signOut, signOut);
