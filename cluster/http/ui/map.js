// A report's map: a row for each kind of module, a column for each layer.

import { h } from "./dom.js";
import { count } from "./format.js";

const CELLS = { "#": "applied", x: "skipped", ".": "absent", " ": "none" };
// In the order of the map. The rows of a part without a title stand by themselves.
const PARTS = {
  input: null,
  attention: "Attention",
  recurrent: "Recurrent",
  mlp: "Feed-forward",
  experts: "Experts",
  norms: "Norms",
  output: null,
  layers: null,
};
const DENSE = 40; // layers, past which the cells have no room for round corners and wide gaps

export function layerMap({ map, stages }, refused) {
  const meanings = {
    applied: refused ? "would apply" : "applied",
    skipped: "skipped",
    absent: "not in the adapter",
  };
  const firsts = map.stages.map((stage) => stage.first_layer);
  const heads = firsts.map((first, i) => [
    first,
    `Stage ${i}`,
    !refused && count(stages[i].wrapped_modules, "module"),
  ]);
  const gaps = map.rows.some(
    (row) => !["input", "output"].includes(row.part) && row.cells.includes(" "),
  );
  return h(
    "figure",
    grid("Modules by layers", map.rows, heads, meanings),
    map.vision && tower(map.vision, meanings),
    h(
      "figcaption.legend",
      Object.entries(meanings).map(([kind, meaning]) => h("span", h(`i.cell.${kind}`), meaning)),
      firsts.length > 1 && h("span", h("i.line"), "stage border"),
      gaps && h("span", "A gap is a layer without that module."),
    ),
  );
}

function tower({ rows, applied, skipped }, meanings) {
  if (!applied && !skipped) return h("p.note", "The adapter has nothing in the vision tower.");
  const { layers = [], outside = [] } = Object.groupBy(rows, (row) => row.part);
  const counts = `${applied} ${meanings.applied}, ${skipped} skipped`;
  const lone = outside.map(({ module, cells }) =>
    h("span", { title: meanings[CELLS[cells]] }, h(`i.cell.${CELLS[cells]}`), h("code", module)),
  );
  return [
    layers.length
      ? grid(
          "The vision tower's modules by layers",
          layers,
          [[0, "Vision tower", counts]],
          meanings,
        )
      : h("p.note", `Vision tower: ${counts}`),
    lone.length > 0 && h("div.legend.outside", "Outside its layers:", lone),
  ];
}

/** Each of `heads` has the first layer of a run of columns, its title and a remark. */
function grid(label, rows, heads, meanings) {
  const layers = rows[0].cells.length;
  const border = (layer) =>
    layer > 0 && heads.some(([first]) => first === layer) ? ".border" : "";
  const step = layers > 60 ? 10 : layers > 16 ? 5 : 1;
  const titles = heads.map(([first, title, remark], i) =>
    h(
      `th.stage${border(first)}`,
      { colspan: (heads[i + 1]?.[0] ?? layers) - first, scope: "colgroup", title: remark },
      title,
      remark && h("span", ` · ${remark}`),
    ),
  );
  const ruler = [...Array(layers).keys()].map((n) =>
    h(
      `th.ruler${border(n)}`,
      { scope: "col", "aria-label": `Layer ${n}` },
      n % step ? "" : String(n),
    ),
  );

  function line(row) {
    const cells = [...row.cells].map((mark, layer) => {
      const meaning = meanings[CELLS[mark]];
      const title = meaning && `${row.module}, layer ${layer}: ${meaning}`;
      return h(`td${border(layer)}`, { title }, h(`i.cell.${CELLS[mark]}`));
    });
    const used = /[#x]/.test(row.cells) ? "" : ".unused";
    return h(`tr${used}`, h("th", { scope: "row" }, row.module), cells, h("td.rank", details(row)));
  }

  const order = Object.keys(PARTS);
  const parts = Map.groupBy(
    rows.toSorted((a, b) => order.indexOf(a.part) - order.indexOf(b.part)),
    (row) => row.part,
  );
  const bodies = [...parts].map(([part, own]) =>
    h(
      "tbody",
      PARTS[part] &&
        h(
          "tr.part",
          h("th", { scope: "rowgroup" }, PARTS[part]),
          ruler.map((_, n) => h(`td${border(n)}`)),
          h("td"),
        ),
      own.map(line),
    ),
  );
  const table = h(
    `table.map${layers > DENSE ? ".dense" : ""}`,
    { "aria-label": label },
    h(
      "thead",
      h("tr", h("td.axis"), titles, h("td")),
      h("tr", h("td.axis", "layer"), ruler, h("td")),
    ),
    bodies,
  );
  table.style.setProperty("--layers", layers);
  return h("div.scroll", { tabindex: 0, role: "group", "aria-label": `Map: ${label}` }, table);
}

function details({ ranks, forms, experts }) {
  const rank = ranks.length && `rank ${ranks[0]}${ranks.length > 1 ? `–${ranks.at(-1)}` : ""}`;
  const others = forms.filter((form) => !["lora", "experts"].includes(form));
  return [rank, ...others, experts && count(experts, "expert")].filter(Boolean).join(", ");
}
