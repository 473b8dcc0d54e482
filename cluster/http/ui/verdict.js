// A report: the verdict, and the map of layers by modules.

import { count, h, size } from "./dom.js";

const CELLS = { "#": "applied", x: "skipped", ".": "absent", " ": "none" };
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
    count(report.wrapped_modules, "module"),
    report.rank > 0 && `rank ${report.rank}`,
    report.forms.join(", "),
    `${size(report.slot_bytes)} in a slot`,
  ];
  return h(
    "div.verdict",
    h(
      `div.notice${tone}`,
      { role: refusal && "alert" },
      h("p", h("strong", title), " ", refusal && h("code", refusal.code), " ", !refusal && detail),
      refusal && h("p", detail),
      facts && h("p.facts", facts.filter(Boolean).join(" · ")),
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

function layerMap({ map, stages }, refused) {
  const firsts = map.stages.map((stage) => stage.first_layer);
  const border = (layer) => (layer > 0 && firsts.includes(layer) ? ".border" : "");
  const meanings = {
    applied: refused ? "would apply" : "applied",
    skipped: "skipped",
    absent: "not in the adapter",
  };
  const layers = [...Array(map.layers).keys()];
  const step = map.layers > 16 ? 5 : 1;

  const stageHeads = firsts.map((first, i) =>
    h(
      `th.stage${border(first)}`,
      { colspan: (firsts[i + 1] ?? map.layers) - first, scope: "colgroup" },
      `Stage ${i}`,
      !refused && h("span", ` · ${count(stages[i].wrapped_modules, "module")}`),
    ),
  );
  const ruler = layers.map((n) =>
    h(
      `th.ruler${border(n)}`,
      { scope: "col", "aria-label": `Layer ${n}` },
      n % step ? "" : String(n),
    ),
  );
  const rows = map.rows.map((row) => {
    const cells = [...row.cells].map((mark, layer) => {
      const meaning = meanings[CELLS[mark]];
      const title = meaning && `${row.module}, layer ${layer}: ${meaning}`;
      return h(`td${border(layer)}`, { title }, h(`i.cell.${CELLS[mark]}`));
    });
    const used = /[#x]/.test(row.cells) ? "" : ".unused";
    return h(`tr${used}`, h("th", { scope: "row" }, row.module), cells, h("td.rank", details(row)));
  });
  const grid = h(
    "table.map",
    { "aria-label": "Modules by layers" },
    h(
      "thead",
      h("tr", h("td"), stageHeads, h("td")),
      h("tr", h("td.axis", "layer"), ruler, h("td")),
    ),
    h("tbody", rows),
  );
  grid.style.setProperty("--layers", map.layers);
  const { vision } = map;
  return h(
    "figure",
    h("div.scroll", { tabindex: 0, role: "group", "aria-label": "The map" }, grid),
    vision &&
      h(
        "p.note",
        `Vision tower: ${vision.applied} applied, ${vision.skipped} skipped. ${details(vision)}`,
      ),
    h(
      "figcaption.legend",
      Object.entries(meanings).map(([kind, meaning]) => h("span", h(`i.cell.${kind}`), meaning)),
      firsts.length > 1 && h("span", h("i.line"), "stage border"),
    ),
  );
}

function details({ ranks, forms }) {
  const rank = ranks.length && `rank ${ranks[0]}${ranks.length > 1 ? `–${ranks.at(-1)}` : ""}`;
  return [rank, ...forms.filter((form) => form !== "lora")].filter(Boolean).join(", ");
}
