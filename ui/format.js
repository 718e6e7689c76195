// The API's values as people read them.

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
const COMMAND_CHARACTERS = 1000;
const whole = new Intl.NumberFormat("en");
const timeOfDay = new Intl.DateTimeFormat("en", { timeStyle: "medium", hourCycle: "h23" });

/** @param {number} number */
export const count = (number) => whole.format(number);

/** @param {number} number */
export const cores = (number) => String(Number(number.toFixed(number < 10 ? 2 : 1)));

/** @param {number} bytes */
export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), UNITS.length - 1);
  const number = bytes / 1024 ** power;
  return bytes ? `${Number(number.toFixed(number < 10 ? 1 : 0))} ${UNITS[power]}` : "0";
}

/** @param {number} milliseconds */
export function duration(milliseconds) {
  const seconds = Math.floor(Math.max(milliseconds, 0) / 1000);
  const [minutes, hours] = [Math.floor(seconds / 60), Math.floor(seconds / 3600)];
  if (seconds < 1) return "<1s";
  if (minutes < 1) return `${seconds}s`;
  if (hours < 1) return `${minutes}m ${seconds % 60}s`;
  return hours < 48 ? `${hours}h ${minutes % 60}m` : `${Math.floor(hours / 24)}d ${hours % 24}h`;
}

/** @param {number} time */
export const clock = (time) => timeOfDay.format(time);

/** @param {Schema["Waiting"]} waiting */
export function estimate({ estimated_wait_seconds: seconds }) {
  if (seconds == null) return "unknown";
  return seconds < 1 ? "now" : `in about ${duration(seconds * 1000)}`;
}

/** @param {Schema["Text"]} value */
export function text(value) {
  if (typeof value === "string") return value;
  return new TextDecoder().decode(Uint8Array.from(atob(value.base64), (byte) => byte.charCodeAt(0)));
}

/** @param {Schema["Text"][]} words */
export function command(words) {
  const quote = (/** @type {string} */ word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
  return words.map(text).map(quote).join(" ").slice(0, COMMAND_CHARACTERS) || "(no process)";
}

/** @param {Schema["Resources"]} resources */
export function resources({ cpu, memory_bytes: memory, ...named }) {
  const others = Object.entries(named).map(([name, units]) => `${units} ${name}`);
  return [`${cores(cpu)} CPU`, ...(memory ? [size(memory)] : []), ...others].join(", ");
}

/** @param {Schema["Outcome"] | null | undefined} outcome */
export const hasFailed = (outcome) =>
  outcome != null && (outcome.reason === "exited" ? outcome.exit_code !== 0 : !["stopped", "preempted"].includes(outcome.reason));

/**
 * The word for an allocation's or a container's state, and the class that colours it.
 * @param {{state: string, outcome?: Schema["Outcome"] | null}} subject
 * @returns {[word: string, tone: string]}
 */
export function status({ state, outcome }) {
  if (!outcome || !["released", "finished"].includes(state)) {
    return [state, ["active", "running"].includes(state) ? "good" : ["queued", "pending"].includes(state) ? "plain" : "notable"];
  }
  const exit = outcome.exit_code ? `exit ${outcome.exit_code}` : "succeeded";
  return [outcome.reason === "exited" ? exit : outcome.reason.replaceAll("_", " "), hasFailed(outcome) ? "bad" : "plain"];
}

/** @param {Schema["Allocation"]} allocation */
export const name = ({ name, index }) => (name ?? "") + (index == null ? "" : `[${index}]`);

/**
 * Times of day at even steps from `from` to `to`.
 * @param {Period} period
 * @param {number} steps
 */
export const ticks = ({ from, to }, steps) =>
  Array.from({ length: steps + 1 }, (_, step) => (step === steps ? "now" : clock(from + ((to - from) * step) / steps)));
