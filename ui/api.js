// Calls to the daemon. The session's token stays in this tab's storage, which no other origin or port can read.

const KEY = "wharf-session";
const CALL_TIME = 30_000;

/** @type {Schema["Session"] | null} */
let session = JSON.parse(sessionStorage.getItem(KEY) ?? "null");

export class Refused extends Error {
  /** @param {Schema["Refusal"]} refusal */
  constructor({ code, message }) {
    super(message);
    this.code = code;
  }
}

/**
 * @param {string} path
 * @param {RequestInit} options
 */
async function send(path, options) {
  const headers = new Headers(session ? { Authorization: `Bearer ${session.token}` } : {});
  const response = await fetch(path, { signal: AbortSignal.timeout(CALL_TIME), ...options, headers, cache: "no-store" });
  if (!response.ok) throw new Refused((await response.json()).error);
  return response;
}

/**
 * @param {string} method
 * @param {string} path
 * @param {object} [body]
 */
export const call = async (method, path, body) => (await send(path, { method, body: JSON.stringify(body) })).json();

/** @param {string} path */
export const get = (path) => call("GET", path);

/** Spends the code in the address, if there is one, and gives the session, if there is one. */
export async function signIn() {
  const code = new URLSearchParams(location.hash.slice(1)).get("code");
  if (code) {
    history.replaceState(null, "", "/");
    session = await call("POST", "/v1/sessions", { code });
    sessionStorage.setItem(KEY, JSON.stringify(session));
  }
  return session;
}

/**
 * The whole lines of a streamed reply, in batches as they arrive.
 * @param {string} path
 * @param {AbortSignal} signal
 */
export async function* lines(path, signal) {
  const reader = (await send(path, { signal })).body?.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader?.read(); read && !read.done; read = await reader?.read()) {
    const batch = (rest + read.value).split("\n");
    rest = batch.pop() ?? "";
    yield batch;
  }
}
