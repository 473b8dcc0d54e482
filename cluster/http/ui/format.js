// Numbers, times and lists, as people read them.

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(bytes, 1)) / 3));
  return `${(bytes / 1000 ** power).toFixed(power ? 1 : 0)}\u00a0${["B", "kB", "MB", "GB", "TB"][power]}`;
}

export const number = (n) => n.toLocaleString([], { maximumFractionDigits: n < 100 ? 1 : 0 });

export const count = (n, noun) => `${n.toLocaleString()} ${noun}${n === 1 ? "" : "s"}`;

export const when = (seconds) =>
  new Date(seconds * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

export const clock = (seconds) => new Date(seconds * 1000).toLocaleTimeString();

export const duration = (seconds) =>
  seconds < 1 ? `${number(1000 * seconds)} ms` : `${number(seconds)} s`;

/** It takes more digits, up to four, rather than call a little 0 or nearly all 100. */
export function percent(part, whole, digits = 2) {
  const exact = (100 * part) / (whole || 1);
  const rounded = Number(exact.toFixed(digits));
  if (digits >= 4) return rounded;
  return rounded % 100 || rounded === exact ? rounded : percent(part, whole, digits + 1);
}

/** As in "1, 2 and 3", or "1, 2, 3 and 40 more". */
export function some(items, most = 8) {
  const rest = items.length > most ? [`${items.length - most} more`] : [];
  return new Intl.ListFormat("en-GB").format([...items.slice(0, most).map(String), ...rest]);
}

export const versions = (numbers) => `version${numbers.length > 1 ? "s" : ""} ${some(numbers)}`;

/** Traffic is in weights, which need not add up to 100. */
export function shares(traffic) {
  const total = Object.values(traffic).reduce((sum, weight) => sum + weight, 0);
  return Object.fromEntries(Object.entries(traffic).map(([n, own]) => [n, percent(own, total)]));
}

/** As in "version 1 (90%) and version 2 (10%)". */
export function split(traffic) {
  const parts = Object.entries(shares(traffic));
  if (parts.length === 1) return `version ${parts[0][0]}`;
  return some(parts.map(([n, share]) => `version ${n} (${share}%)`)) || "no version";
}
