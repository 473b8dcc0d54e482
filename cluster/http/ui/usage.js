// What the tenant has used in the last thirty days, and its quotas.

import { call } from "./api.js";
import { card, h, size, table } from "./dom.js";

const COUNTS = ["requests", "prompt_tokens", "cached_tokens", "completion_tokens"];
const DAYS = 30;

export async function usageView() {
  const start = new Date(Date.now() - (DAYS - 1) * 86400e3).toISOString().slice(0, 10);
  const usage = await call("GET", `v1/usage?start=${start}`);
  const { storage, quota } = usage;
  const figure = (label, value, most) =>
    h("div.card", h("dt", label), h("dd", value, most && h("small", ` ${most}`)));
  const has = (name) => quota[name] != null;
  const rows = usage.data.toReversed().map((row) =>
    h(
      "tr",
      h("td", row.day),
      h("td", row.adapter ? `${row.adapter}@${row.version}` : "Base model"),
      COUNTS.map((name) => h("td", row[name].toLocaleString())),
    ),
  );
  const headings = [
    "Day (UTC)",
    "Model",
    "Requests",
    "Prompt tokens",
    "Of them cached",
    "Output tokens",
  ];
  return h(
    "div",
    h("h1", "Usage"),
    h(
      "dl.figures",
      figure(
        "Requests",
        usage.requests.toLocaleString(),
        has("concurrent_requests") && `at most ${quota.concurrent_requests} at once`,
      ),
      figure(
        "Tokens",
        usage.total_tokens.toLocaleString(),
        has("tokens_per_minute") && `at most ${quota.tokens_per_minute.toLocaleString()} a minute`,
      ),
      figure("Adapters", storage.adapters, has("adapters") && `of ${quota.adapters}`),
      figure("Stored", size(storage.bytes), has("bytes") && `of ${size(quota.bytes)}`),
    ),
    card(
      `The last ${DAYS} days`,
      rows.length ? table(headings, rows) : h("p.note", "There were no requests."),
    ),
  );
}
