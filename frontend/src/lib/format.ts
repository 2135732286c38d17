const MINUTE = 60;
const HOUR = 3600;
const DAY = 86_400;
const counts = new Intl.NumberFormat("en");
const shortCounts = new Intl.NumberFormat("en", { notation: "compact" });
const moments = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });
let clockOffset = 0;

/** Measure ages by the server's clock, since the browser's may be wrong. */
export function setServerTime(seconds: number): void {
  clockOffset = seconds - Date.now() / 1000;
}

export function now(): number {
  return Date.now() / 1000 + clockOffset;
}

export function formatCount(count: number): string {
  return counts.format(count);
}

export function formatShortCount(count: number): string {
  return shortCounts.format(count);
}

export function plural(count: number, noun: string): string {
  return `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
}

export function formatUsd(usd: number): string {
  if (usd > 0 && usd < 0.0001) return "< $0.0001";
  const digits = usd > 0 && usd < 0.1 ? 4 : 2;
  const options = { minimumFractionDigits: digits, maximumFractionDigits: digits };
  return `$${usd.toLocaleString("en", options)}`;
}

/** A measured duration, such as "12.5 ms". */
export function formatDuration(seconds: number): string {
  if (seconds < 1) return `${(seconds * 1000).toFixed(seconds < 0.01 ? 2 : 1)} ms`;
  if (seconds < 2 * MINUTE) return `${seconds.toFixed(2)} s`;
  if (seconds < 2 * HOUR) return `${(seconds / MINUTE).toFixed(1)} min`;
  return seconds < 2 * DAY ? `${(seconds / HOUR).toFixed(1)} h` : `${(seconds / DAY).toFixed(1)} d`;
}

/** A rough duration in words, such as "3 hours". */
export function formatRoughly(seconds: number): string {
  if (seconds < MINUTE) return plural(Math.floor(seconds), "second");
  if (seconds < HOUR) return plural(Math.floor(seconds / MINUTE), "minute");
  if (seconds < 2 * DAY) return plural(Math.round(seconds / HOUR), "hour");
  return plural(Math.round(seconds / DAY), "day");
}

export function formatRelative(at: number): string {
  const age = now() - at;
  if (age > -1 && age < 10) return "just now";
  return age > 0 ? `${formatRoughly(age)} ago` : `in ${formatRoughly(-age)}`;
}

export function formatMoment(at: number): string {
  const date = new Date(at * 1000);
  return Number.isNaN(date.getTime()) ? "the far future" : moments.format(date);
}

/** Turn a name such as `order_id` into "Order id". */
export function humanize(name: string): string {
  const words = name.replace(/[_-]+/g, " ").trim() || name;
  return words.charAt(0).toUpperCase() + words.slice(1);
}

/** The end of a long id, which is the part that differs. */
export function shortId(id: string): string {
  return id.length > 22 ? `…${id.slice(-10)}` : id;
}

export function shorten(text: string, length: number): string {
  return text.length > length ? `${text.slice(0, length)}…` : text;
}
