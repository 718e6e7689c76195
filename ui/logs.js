// The output of one allocation, followed live and shown as plain text.

import { lines, Refused } from "./api.js";
import { byId, element, setText, sleep } from "./dom.js";
import * as format from "./format.js";

const TAIL_LINES = 500;
const KEPT_CHARACTERS = 200_000;
const KEPT_PIECES = 2000;
/** After this much the stream is opened afresh at its end, so a page that can't keep up skips ahead. */
const SKIP_AFTER = 4_000_000;
const PACE = 100;
// eslint-disable-next-line no-control-regex -- a terminal's colours and cursor movements, which are left out
const ESCAPES = /\x1b\[[0-?]*[ -/]*[@-~]/g;
// eslint-disable-next-line no-control-regex -- every control but tab and newline
const CONTROLS = /[\x00-\x08\x0b-\x1f]/g;
/** Unicode has a picture of each control character, in order, from here. */
const PICTURES = 0x2400;

/** @param {string} text */
const plain = (text) =>
  text.replace(ESCAPES, "").replace(/\r\n?/g, "\n").replace(CONTROLS, (control) => String.fromCharCode(PICTURES + control.charCodeAt(0)));

/**
 * @param {HTMLElement} view
 * @param {Schema["LogPiece"][]} pieces
 * @param {boolean} named Whether each line says which container printed it.
 */
function append(view, pieces, named) {
  const atEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 20;
  for (const { container, stream, text } of pieces.slice(-KEPT_PIECES)) {
    const shown = plain(format.text(text).slice(-KEPT_CHARACTERS));
    view.append(element("span", stream, named ? shown.replace(/^(?=.)/gm, `${container.split("/")[1]} | `) : shown));
  }
  let excess = (view.textContent ?? "").length - KEPT_CHARACTERS;
  for (let pieces = view.childElementCount; pieces > 1 && (excess > 0 || pieces > KEPT_PIECES); pieces--) {
    excess -= view.firstChild?.textContent?.length ?? 0;
    view.firstChild?.remove();
  }
  if (atEnd) view.scrollTop = view.scrollHeight;
}

/**
 * Says whether it reached the end of the output.
 * @param {string} id
 * @param {() => boolean} named
 * @param {AbortSignal} signal
 */
async function followOnce(id, named, signal) {
  const attempt = new AbortController();
  const path = `/v1/allocations/${encodeURIComponent(id)}/logs?json=true&follow=true&tail=${TAIL_LINES}`;
  let read = 0;
  try {
    for await (const batch of lines(path, AbortSignal.any([signal, attempt.signal]))) {
      if (signal.aborted) break;
      if (read === 0) byId("log").replaceChildren();
      append(byId("log"), batch.map((line) => JSON.parse(line)), named());
      read += batch.reduce((sum, line) => sum + line.length, 0);
      if (read > SKIP_AFTER) return false;
      await sleep(PACE);
    }
    return true;
  } finally {
    attempt.abort();
  }
}

/**
 * @param {string} id
 * @param {() => boolean} named
 * @param {AbortSignal} signal
 */
export async function followLog(id, named, signal) {
  const note = (/** @type {string} */ text) => signal.aborted || setText(byId("log-note"), text);
  byId("log").replaceChildren();
  while (!signal.aborted) {
    try {
      note("following");
      if (await followOnce(id, named, signal)) return note(byId("log").firstChild ? "ended" : "none was logged");
    } catch (error) {
      if (error instanceof Refused && error.code === "not_found") return note(error.message);
      note("reconnecting");
    }
    await sleep(1000);
  }
}
