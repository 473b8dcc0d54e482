// What a tenant has used, day by day, and its quotas.

import { call, listAdapters } from "./api.js";
import { dayChart } from "./chart.js";
import { card, field, figure, fill, h, loadInto, meter, row, select, table } from "./dom.js";
import { QUOTAS } from "./quotas.js";

const COUNTS = {
  requests: "Requests",
  prompt_tokens: "Prompt tokens",
  cached_tokens: "Of them cached",
  completion_tokens: "Output tokens",
};
const SERIES = {
  tokens: [
    ["prompt_tokens", "prompt tokens"],
    ["completion_tokens", "output tokens"],
  ],
  requests: [["requests", "requests"]],
};
const LISTED = 50;

export async function usageView() {
  return h("div", h("h1", "Usage"), await usageCards("v1"));
}

/** `root` is the tenant's own part of the API, or the admin's. `options` are for calls as it. */
export async function usageCards(root, options) {
  const read = (days) => call("GET", `${root}/usage?start=${lastDays(days)[0]}`);
  const [usage, adapters] = await Promise.all([read(30), listAdapters(options)]);
  const [title, place] = [h("h2"), h("div.stack")];
  const period = select([30, 7, 90].map((days) => [days, `${days} days`]));
  const measure = select([
    ["tokens", "Tokens"],
    ["requests", "Requests"],
  ]);

  function show(load) {
    const [days, own] = [Number(period.value), h("div.stack")];
    fill(title, `The last ${days} days`);
    fill(place, own);
    return loadInto(own, "Loading usage…", async () =>
      byDay(await load(days), days, measure.value),
    );
  }

  const controls = h(
    "div.row.inline.aside",
    { onchange: () => show(read) },
    field("Show", measure),
    field("Period", period),
  );
  await show(() => usage);
  const pinned = adapters.filter((adapter) => adapter.pinned).length;
  return [
    h("section.card", { "aria-label": "Usage by day" }, title, controls, place),
    card("Quotas", quotas(usage.quota, { ...usage.storage, pinned })),
  ];
}

/** Returns the days in UTC, up to today. */
const lastDays = (days) =>
  Array.from({ length: days }, (_, i) =>
    new Date(Date.now() - (days - 1 - i) * 86400e3).toISOString().slice(0, 10),
  );

function sums(rows = []) {
  const sum = (name) => [name, rows.reduce((total, one) => total + one[name], 0)];
  return Object.fromEntries(Object.keys(COUNTS).map(sum));
}

function byDay(usage, count, measure) {
  if (!usage.data.length) return h("p.note", "There were no requests.");
  const onDay = Map.groupBy(usage.data, (one) => one.day);
  const all = [...new Set([...lastDays(count), ...onDay.keys()])].sort();
  const days = all.map((day) => ({ day, ...sums(onDay.get(day)) }));
  const tokens = (one) => one.prompt_tokens + one.completion_tokens;
  const ofModel = Map.groupBy(usage.data, (one) =>
    one.adapter ? `${one.adapter}@${one.version}` : "Base model",
  );
  const models = [...ofModel]
    .map(([model, rows]) => ({ model, ...sums(rows) }))
    .sort((a, b) => tokens(b) - tokens(a));
  const rest =
    models.length > LISTED
      ? [{ model: `${models.length - LISTED} others`, ...sums(models.slice(LISTED)) }]
      : [];
  const counted = (heading, name, rows) =>
    table(
      [
        [heading, ".name"],
        ...Object.entries(COUNTS).map(([count, label]) => [
          label,
          count === "cached_tokens" ? ".number.wide" : ".number",
        ]),
      ],
      rows.map((one) => row(one[name], ...Object.keys(COUNTS).map((n) => one[n].toLocaleString()))),
    );
  return [
    h(
      "dl.figures",
      Object.entries(COUNTS).map(([name, label]) => figure(label, usage[name].toLocaleString())),
    ),
    dayChart(days, SERIES[measure], `A chart of ${measure} by day`),
    h(
      "details",
      h("summary", "Each day's numbers"),
      counted("Day (UTC)", "day", days.filter((one) => onDay.has(one.day)).reverse()),
    ),
    counted("Model", "model", [...models.slice(0, LISTED), ...rest]),
  ];
}

/** A stock is shown against its limit. Of a rate there is only the limit to show. */
function quotas(quota, held) {
  const figures = Object.entries(QUOTAS).map(([name, { label, show }]) => {
    const [most, used] = [quota[name], held[name]];
    if (used === undefined)
      return figure(
        label,
        most == null ? "No limit" : show(most),
        most != null && h("small", " at most"),
      );
    if (most == null) return figure(label, show(used), h("small", " with no limit"));
    return figure(
      label,
      show(used),
      h("small", ` of ${show(most)}`),
      meter(used, most, used >= most ? ".warn" : ""),
    );
  });
  return h("dl.figures", figures);
}
