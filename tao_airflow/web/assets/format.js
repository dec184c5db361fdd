export const NONE = "—";

/** In the time zone that was chosen in Airflow. */
function clock(options) {
  try {
    const timeZone = JSON.parse(localStorage.getItem("timezone")) ?? undefined;
    return new Intl.DateTimeFormat("sv-SE", { ...options, timeZone });
  } catch {
    return new Intl.DateTimeFormat("sv-SE", options);
  }
}
// Swedish writes 2026-01-31 14:05:00, as Airflow does.
const moments = clock({ dateStyle: "short", timeStyle: "medium" });

/** From seconds since the epoch, or from ISO 8601. */
export function moment(value) {
  const date = new Date(typeof value === "number" ? value * 1000 : value);
  return value && !Number.isNaN(date.getTime()) ? moments.format(date) : NONE;
}

export function duration(seconds) {
  if (seconds == null) return NONE;
  const whole = Math.max(Math.round(seconds), 0);
  const parts = [[Math.floor(whole / 86400), "d"], [Math.floor(whole / 3600) % 24, "h"], [Math.floor(whole / 60) % 60, "m"], [whole % 60, "s"]];
  const first = parts.findIndex(([amount]) => amount);
  return first < 0 ? "0s" : parts.slice(first, first + 2).map((part) => part.join("")).join(" ");
}

export function hours(value) {
  if (value == null) return NONE;
  if (value > 0 && value < 0.005) return "<0.01";
  const digits = value >= 100 || !value ? 0 : value >= 10 ? 1 : 2;
  return value.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits });
}

/** Prices name no currency. */
export function money(value) {
  if (value == null) return NONE;
  return value > 0 && value < 0.005 ? "<0.01" : value.toLocaleString("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 });
}

export const metric = (value) => (value == null ? NONE : String(Number(value.toPrecision(4))));

export const percent = (share) => (share == null ? NONE : `${Math.round(100 * share)}%`);

export const count = (amount, noun, plural = `${noun}s`) => `${amount.toLocaleString("en")} ${amount === 1 ? noun : plural}`;

export function shape({ num_nodes: nodes, gpu_count: gpus }) {
  if (nodes == null) return NONE;
  const each = gpus ? count(gpus, "GPU") : "CPU";
  return nodes > 1 ? `${nodes} × ${each}` : each;
}

export const capitalised = (word) => word[0].toUpperCase() + word.slice(1).toLowerCase();
