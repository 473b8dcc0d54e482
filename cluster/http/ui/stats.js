// An adapter's versions side by side, by their errors and latencies.

import { adapterPath, call } from "./api.js";
import { card, field, h, problem, row, select, table } from "./dom.js";
import { duration, percent, shares } from "./format.js";
import { morph } from "./live.js";

const PERIODS = [
  [60, "The last hour"],
  [5, "The last 5 minutes"],
  [1440, "The last day"],
];
const COLUMNS = 6;
const time = (kind, rank) => (one) => (one[kind][rank] === null ? "–" : duration(one[kind][rank]));
const MEASURES = [
  ["Calls", (one) => one.requests.toLocaleString()],
  ["Errors", errors],
  ["First token, median", time("first_token_seconds", "p50")],
  ["First token, 95th percentile", time("first_token_seconds", "p95")],
  ["Each further token, median", time("seconds_per_token", "p50")],
  ["Each further token, 95th percentile", time("seconds_per_token", "p95")],
];

export const readStats = (name, minutes, options) =>
  call("GET", `${adapterPath(name)}:stats?minutes=${minutes}`, null, options);

export function statsCard(name) {
  const place = h("div");
  const period = select(PERIODS, { onchange: () => show(latest) });
  let latest;

  async function show(adapter, options) {
    const minutes = period.value;
    latest = adapter;
    const drawn = await readStats(name, minutes, options).then(
      ({ data }) => sideBySide(adapter, data),
      (error) => problem(error),
    );
    if (minutes === period.value && adapter === latest) morph(place, h("div", drawn));
  }

  const element = card("Errors and latency", h("div.inline.aside", field("Period", period)), place);
  return { element, show };
}

function sideBySide(adapter, data) {
  const traffic = shares(adapter.traffic);
  const wanted = data.filter((one) => one.version in traffic || one.requests);
  if (!wanted.some((one) => one.requests)) return h("p.note", "It had no calls in this period.");
  const rank = (one) => traffic[one.version] ?? (one.version === adapter.version ? 0 : -1);
  const shown = wanted
    .toSorted((a, b) => rank(b) - rank(a) || b.version - a.version)
    .slice(0, COLUMNS)
    .sort((a, b) => a.version - b.version);
  const measures = [["Traffic now", (one) => `${traffic[one.version] ?? 0}%`], ...MEASURES];
  const compared = table(
    ["", ...shown.map((one) => [`Version ${one.version}`, ".number"])],
    measures.map(([label, measure]) => row(label, ...shown.map(measure))),
  );
  compared.classList.add("compared");
  const left = wanted.length - shown.length;
  return [compared, left > 0 && h("p.note", `${left} older versions also had calls.`)];
}

function errors({ errors: failed, requests }) {
  if (!failed) return requests ? "0" : "–";
  return h("span.wrong", `${failed.toLocaleString()} (${percent(failed, requests, 1)}%)`);
}
