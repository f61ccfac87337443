// Numbers as people read them.

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];

export const sum = (values) => values.reduce((total, value) => total + value, 0);

export const count = (value) => Math.round(value).toLocaleString("en-US");

export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

export function size(bytes) {
  const power = Math.min(UNITS.length - 1, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  const value = bytes / 1024 ** power;
  return `${Number(value.toFixed(power && value < 100 ? 1 : 0))} ${UNITS[power]}`;
}

export const speed = (bytes) => `${size(bytes)}/s`;

/** Nearly all is not all, and a little is not nothing. */
export function percent(share) {
  if (share > 1e-6 && share < 0.005) return "<1%";
  return share >= 0.995 && share < 1 - 1e-6 ? ">99%" : `${Math.round(100 * share)}%`;
}

/** Cents for a real bill, and two digits where cents would show little. */
export function usd(dollars) {
  const amount = Math.abs(dollars) < 5e-8 ? 0 : Math.abs(dollars);
  const digits = amount ? Math.min(7, Math.max(2, 1 - Math.floor(Math.log10(amount)))) : 2;
  const text = amount.toLocaleString("en-US", { minimumFractionDigits: 2, maximumFractionDigits: digits });
  return `${dollars < 0 && amount ? "−" : ""}$${text}`;
}

export function duration(seconds) {
  const [unit, length] = [["d", 86400], ["h", 3600], ["min", 60]].find(([, one]) => seconds >= one) ?? ["s", 1];
  return `${Number((seconds / length).toFixed(seconds < 10 * length ? 1 : 0))} ${unit}`;
}

export const latency = (seconds) => (seconds < 1 ? `${Number((1000 * seconds).toFixed(seconds < 0.01 ? 1 : 0))} ms` : duration(seconds));

export const ago = (seconds) => (seconds < 5 ? "just now" : `${duration(Math.round(seconds))} ago`);

/** The start of one of the ledger's steps. Its days are UTC, and shorter steps are in the reader's time. */
export function moment(seconds, stepSeconds) {
  const day = { month: "short", day: "numeric" };
  const clock = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
  const parts = { 60: clock, 3600: { ...day, ...clock } }[stepSeconds] ?? { ...day, timeZone: "UTC" };
  return new Date(1000 * seconds).toLocaleString("en-US", parts);
}
