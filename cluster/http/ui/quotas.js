// The kinds of quota: how each is named, shown and typed.

import { size } from "./format.js";

const plain = { show: (n) => n.toLocaleString(), unit: 1, least: 0 };

export const QUOTAS = {
  adapters: { ...plain, label: "Adapters", after: "adapters" },
  bytes: {
    ...plain,
    label: "Stored",
    after: "stored",
    field: "Stored, in GB",
    show: size,
    unit: 1e9,
  },
  pinned: { ...plain, label: "Pinned adapters", after: "pinned" },
  concurrent_requests: { ...plain, label: "Requests at once", after: "at once", least: 1 },
  tokens_per_minute: { ...plain, label: "Tokens a minute", after: "tokens a minute", least: 1 },
};

/** As in "at most 100 adapters, 2.0 GB stored". */
export function describeQuota(quota) {
  const limits = Object.entries(QUOTAS)
    .filter(([name]) => quota[name] != null)
    .map(([name, { after, show }]) => `${show(quota[name])} ${after}`);
  return limits.length ? `at most ${limits.join(", ")}` : "no limits";
}
