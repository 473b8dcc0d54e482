// A report: the verdict, with its map and its warnings.

import { h } from "./dom.js";
import { count, size } from "./format.js";
import { layerMap } from "./map.js";

const TASKS = { classify: "a classifier", embed: "an embedder" };
const LISTED = 500;

/** `refusal` has a code and a message, and `refused` is the word above it. */
export function verdict(report, refusal, refused = "Refused") {
  const partial = report.coverage === "partial";
  const idle = report.warnings.some(({ code }) => code === "no_effect");
  const all = report.wrapped_modules + report.skipped.length;
  const [tone, title, detail] = refusal
    ? [".bad", refused, refusal.message]
    : partial
      ? [".warn", "Accepted in part.", `${report.wrapped_modules} of its ${all} modules apply.`]
      : idle
        ? [".warn", "Accepted, but it has no effect.", ""]
        : [
            ".good",
            "Accepted in full.",
            report.warnings.length
              ? "See the warning below."
              : "It acts exactly as it was trained.",
          ];
  const facts = !refusal && [
    TASKS[report.task],
    count(report.wrapped_modules, "module"),
    report.rank > 0 && `rank ${report.rank}`,
    report.forms.join(", "),
    `${size(report.slot_bytes)} in a slot`,
  ];
  const parts = Object.entries(report.mix).map(
    ([part, weight]) => `${weight < 0 ? "−" : "+"} ${Math.abs(weight)} × ${part}`,
  );
  return h(
    "div.verdict",
    h(
      `div.notice${tone}`,
      { role: refusal && "alert" },
      h("p", h("strong", title), " ", refusal && h("code", refusal.code), " ", !refusal && detail),
      refusal && h("p", detail),
      facts && h("p.facts", facts.filter(Boolean).join(" · ")),
    ),
    parts.length > 0 &&
      h("p.note", "It is the mix ", h("code", parts.join(" ").replace(/^\+ /, ""))),
    report.trigger.length > 0 &&
      h(
        "p.note",
        `It acts from its trigger on, so a prompt must hold the tokens ${report.trigger.join(", ")}.`,
      ),
    report.map && layerMap(report, Boolean(refusal)),
    !refusal && report.warnings.map((w) => h("p.warning", h("code", w.code), " ", w.message)),
    listing(
      "skipped module",
      report.skipped.map(({ module }) => module),
    ),
    listing(
      "renamed key",
      report.renamed.map(({ from, to }) => `${from} → ${to}`),
    ),
  );
}

function listing(noun, items) {
  if (!items.length) return null;
  const rest = items.length > LISTED && h("li", `and ${items.length - LISTED} more`);
  const shown = items.slice(0, LISTED).map((item) => h("li", item));
  return h("details", h("summary", count(items.length, noun)), h("ul.paths", shown, rest));
}
