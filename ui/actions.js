// Asking for a change: the question before it, and the refusal after it.

import { call } from "./api.js";
import { byId, setText } from "./dom.js";

const TOAST_TIME = 8000;
let toastTimer = 0;

/**
 * @param {string} question
 * @param {string} effect
 * @param {string} verb
 * @returns {Promise<boolean>}
 */
export function confirm(question, effect, verb) {
  /** @type {HTMLDialogElement} */
  const dialog = byId("confirm");
  setText(byId("confirm-question"), question);
  setText(byId("confirm-effect"), effect);
  setText(byId("confirm-yes"), verb);
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true }));
}

/**
 * Its effect shows through the events that it causes.
 * @param {string} method
 * @param {string} path
 */
export async function act(method, path) {
  try {
    await call(method, path);
  } catch (error) {
    const toast = byId("toast");
    setText(toast, error instanceof Error ? error.message : String(error));
    toast.hidden = false;
    clearTimeout(toastTimer);
    toastTimer = setTimeout(() => (toast.hidden = true), TOAST_TIME);
  }
}
