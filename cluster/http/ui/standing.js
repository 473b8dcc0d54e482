// Whether calls to an adapter's name are answered. "Serving" is said only if nothing speaks against it.

import { failing } from "./api.js";
import { h } from "./dom.js";
import { count, shares } from "./format.js";

export const RECENT_MINUTES = 5;

/** `recent` has the `data` of the last minutes' statistics, or the `error` of asking for them. */
export function standing(app, adapter, recent) {
  const { name, traffic } = adapter;
  const serving = Object.keys(traffic).map(Number);
  const link = (n) => h("a", { href: `#/adapters/${name}@${n}` }, `${name}@${n}`);
  const withShare = (n) => [link(n), ` has ${shares(traffic)[n]}% of the traffic, but `];
  const said = (tone, label, ...reasons) => ({ tone, label, reasons });
  if (!serving.length) return said("", "No traffic");

  const broken = failing(adapter).map((n) => [
    withShare(n),
    "the server's flags bar it, so those calls fail. See its verdict, or move the traffic under Versions.",
  ]);
  if (adapter.failure && adapter.version in traffic && !failing(adapter).includes(adapter.version))
    broken.push([withShare(adapter.version), "its files cannot be read."]);
  if (broken.length)
    return said(".bad", broken.length < serving.length ? "Failing in part" : "Failing", ...broken);
  if (!app.deployment.pipelines)
    return said(".bad", "No pipeline", "No pipeline is running, so every call fails for now.");
  if (recent.error)
    return said(".warn", "Not known", `Its state cannot be read. ${recent.error.message}`);
  if (adapter.versions.some((one) => one.version in traffic && !one.planned))
    return said(".warn", "Not checked yet", "The server's flags have changed, and may bar it.");
  const hopeless = recent.data
    .filter((one) => one.version in traffic && one.requests && one.errors === one.requests)
    .map(({ version, requests }) => [
      withShare(version),
      `none of its calls of the last ${RECENT_MINUTES} minutes succeeded: ${count(requests, "error")}. Try it below to see why.`,
    ]);
  return hopeless.length
    ? said(".bad", "Recent calls failed", ...hopeless)
    : said(".good", "Serving");
}
