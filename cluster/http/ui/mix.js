// Making a mix: a version that is the weighted sum of others.

import { adapterPath, putJson } from "./api.js";
import { busy, button, fill, h } from "./dom.js";
import { registration } from "./registration.js";

const MOST_PARTS = 8;

export function mixView(app, { name: first, version }, signal) {
  const rows = h("div.rows");
  const known = (app.adapters ?? []).flatMap(({ name, versions }) =>
    versions
      .slice(-5)
      .reverse()
      .map((one) => h("option", { value: `${name}@${one.version}` })),
  );
  const another = button(".small", "Add a part", () => addRow().querySelector("input").focus());

  function addRow(value) {
    const remove = () => {
      part.remove();
      changed();
      another.focus();
    };
    const part = h(
      "div.row",
      h("input.grow", {
        value,
        list: "versions",
        placeholder: "name@version",
        spellcheck: "false",
        autocomplete: "off",
      }),
      "×",
      h("input.number", { type: "number", step: "any", value: 0.5, required: true }),
      button(".small.quiet", "Remove", remove),
    );
    rows.append(part);
    changed();
    return part;
  }

  function changed() {
    [...rows.children].forEach(({ children: [reference, weight, remove] }, i) => {
      reference.ariaLabel = `Part ${i + 1}`;
      weight.ariaLabel = `Weight of part ${i + 1}`;
      remove.ariaLabel = `Remove part ${i + 1}`;
    });
    another.disabled = rows.children.length >= MOST_PARTS;
    fill(result);
  }

  const parts = () =>
    [...rows.children]
      .map(({ children: [reference, weight] }) => [reference.value.trim(), Number(weight.value)])
      .filter(([reference]) => reference);

  function check() {
    const references = parts().map(([reference]) => reference);
    const twice = references.find((one, i) => references.indexOf(one) < i);
    if (!references.length) throw new Error("Name at least one adapter to mix.");
    if (twice) throw new Error(`${twice} is in the mix twice. Give it one weight.`);
  }

  function send(target, query, place) {
    fill(place, busy("Mixing…"));
    const path = `${adapterPath(target)}?${new URLSearchParams(query)}`;
    return putJson(path, { mix: Object.fromEntries(parts()) });
  }

  const element = h(
    "div.stack",
    h("h2", "Parts and their weights"),
    rows,
    h("div.row", another),
    h("datalist", { id: "versions" }, known),
  );
  const { form, result } = registration(app, { element, check, send }, "", signal);
  addRow(first && `${first}${version ? `@${version}` : ""}`);
  addRow();
  return h(
    "div",
    h("h1", "Make a mix"),
    h(
      "p.note",
      `A mix is the weighted sum of up to ${MOST_PARTS} plain LoRA versions. It is stored as a version of its own, and outlives its parts. Their ranks add up, to at most ${app.deployment.max_lora_rank}. A weight may be negative.`,
    ),
    form,
    result,
  );
}
