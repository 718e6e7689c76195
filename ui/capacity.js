// The charts of granted against used capacity. Each class has a pale band for its grant, and a solid one for its use.

import { byId, element, setChildren } from "./dom.js";
import * as format from "./format.js";
import { store } from "./store.js";

const SVG = "http://www.w3.org/2000/svg";
const CLASSES = /** @type {const} */ (["guaranteed", "opportunistic"]);
/** Room above the highest value, for the label of the capacity. */
const HEADROOM = 1.2;

const CHARTS = /** @type {const} */ ([
  { id: "cpu", title: "CPU", resource: "cpu", granted: "granted_cpu", used: "used_cpu", print: format.cores, unit: " cores" },
  { id: "memory", title: "Memory", resource: "memory_bytes", granted: "granted_memory_bytes", used: "used_memory_bytes", print: format.size, unit: "" },
]);

/** @typedef {typeof CHARTS[number]} Chart */
/** @typedef {{from: number, to: number, sample: Schema["LoadSample"]}} Step */

/**
 * Each sample holds until the next. Times become shares of the period.
 * @param {Period} period
 * @returns {Step[]}
 */
function steps({ from, to }) {
  const shares = store.samples.map(({ time }) => Math.max((Date.parse(time) - from) / (to - from), 0));
  return store.samples.map((sample, index) => ({ from: shares[index], to: shares[index + 1] ?? 1, sample })).filter((step) => step.to > step.from);
}

/**
 * @param {Step[]} all
 * @param {string} className
 * @param {(sample: Schema["LoadSample"]) => number} low
 * @param {(sample: Schema["LoadSample"]) => number} high
 */
function band(all, className, low, high) {
  const upper = all.map(({ from, to, sample }) => `${from},${1 - high(sample)} ${to},${1 - high(sample)}`);
  const lower = all.map(({ from, to, sample }) => `${to},${1 - low(sample)} ${from},${1 - low(sample)}`);
  const shape = document.createElementNS(SVG, "polygon");
  shape.setAttribute("class", className);
  shape.setAttribute("points", [...upper, ...lower.reverse()].join(" "));
  return shape;
}

/**
 * @param {Chart} chart
 * @param {Step[]} all
 * @param {number} capacity
 */
function plot(chart, all, capacity) {
  const height = (/** @type {Schema["ClassSample"]} */ load) => Math.max(load[chart.granted], load[chart.used]);
  const top = HEADROOM * (Math.max(capacity, ...all.map(({ sample }) => height(sample.guaranteed) + height(sample.opportunistic))) || 1);
  const picture = document.createElementNS(SVG, "svg");
  picture.setAttribute("viewBox", "0 0 1 1");
  picture.setAttribute("preserveAspectRatio", "none");
  picture.ariaHidden = "true";
  for (const name of CLASSES) {
    const base = (/** @type {Schema["LoadSample"]} */ sample) => (name === "guaranteed" ? 0 : height(sample.guaranteed) / top);
    for (const part of /** @type {const} */ (["granted", "used"])) {
      picture.append(band(all, `${name} ${part}`, base, (sample) => base(sample) + sample[name][chart[part]] / top));
    }
  }
  const line = element("div", "capacity", `capacity ${chart.print(capacity)}${chart.unit}`);
  line.style.bottom = `${(100 * capacity) / top}%`;
  return element("div", "plot", picture, line);
}

/**
 * @param {Chart} chart
 * @param {Schema["Node"]} node
 */
function legend({ resource, print }, node) {
  const items = CLASSES.flatMap((name) => {
    const item = (/** @type {string} */ part, /** @type {number} */ amount) =>
      element("li", name, element("i", `swatch ${part}`), element("b", "", print(amount)), part);
    return [element("li", "", name), item("used", node[name].used[resource]), item("granted", node[name].allocated[resource])];
  });
  return element("ul", "legend shares", ...items);
}

/**
 * @param {Schema["Node"]} node
 * @param {Period} period
 */
export function drawCapacity(node, period) {
  const all = steps(period);
  for (const chart of CHARTS) {
    setChildren(byId(chart.id), [
      element("div", "bar", element("h2", "grow", chart.title), legend(chart, node)),
      plot(chart, all, node.capacity[chart.resource]),
      element("div", "axis", ...format.ticks(period, 3).map((tick) => element("span", "", tick))),
    ]);
  }
}
