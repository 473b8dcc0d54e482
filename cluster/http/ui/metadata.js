// One version's files, and its owner's notes on it.

import { adapterPath, call, download } from "./api.js";
import { actionForm, button, card, fill, h, toast } from "./dom.js";
import { size, when } from "./format.js";

const MOST_NOTES = 32;

const isPlain = ({ task, forms, trigger, refused }) =>
  task === "generate" && forms.join() === "lora" && !trigger.length && !refused;

export function metadataCard(app, adapter, changed) {
  const own = adapter.versions.find(({ version }) => version === adapter.version);
  const path = adapterPath(adapter.name, own.version);
  const [place, rows] = [h("div.stack"), h("div.rows")];
  const key = { "data-key": "metadata" }; // the focus goes from Edit to Save, and back

  function show() {
    const notes = Object.entries(own.metadata);
    const none = own.planned ? "It has no metadata." : "Its metadata cannot be read just now.";
    form.removeAttribute("data-edited");
    fill(
      place,
      h(
        "dl.pairs",
        [h("dt", "Digest"), h("dd", h("code", own.digest))],
        [h("dt", "Added"), h("dd", when(own.created))],
        notes.map(([name, value]) => [h("dt.own", name), h("dd", value)]),
      ),
      h(
        "div.row",
        app.manages && [
          button("", `Download (${size(own.bytes)})`, () => form.run(save)),
          own.planned && button("", "Edit metadata", edit, key),
          isPlain(adapter) &&
            h("a.button", { href: `#/mix/${adapter.name}@${own.version}` }, "Use in a mix"),
        ],
        !notes.length && h("span.note", none),
      ),
    );
  }

  async function save() {
    const file = await download(`${path}:download`);
    const href = URL.createObjectURL(file);
    h("a", { href, download: file.name }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  }

  const another = button(".small", "Add an entry", () => addRow().firstChild.focus());

  function addRow([name, value] = []) {
    const remove = () => {
      entry.remove();
      another.disabled = false;
      another.focus();
    };
    // Text areas, since an input would drop the line breaks of what a trainer wrote.
    const text = (kind, label, given) =>
      h(
        `textarea${kind}`,
        { rows: 1, maxlength: 1024, placeholder: label, "aria-label": label },
        given,
      );
    const entry = h(
      "div.row",
      text(".key", "Key", name),
      text(".grow", "Value", value),
      button(".small.quiet", "Remove", remove),
    );
    rows.append(entry);
    another.disabled = rows.children.length >= MOST_NOTES;
    return entry;
  }

  function edit() {
    const cancel = () => {
      show();
      place.querySelector("[data-key]").focus();
    };
    fill(rows);
    Object.entries(own.metadata).forEach((entry) => addRow(entry));
    if (!rows.children.length) addRow();
    form.toggleAttribute("data-edited", true);
    fill(
      place,
      rows,
      h(
        "div.row",
        another,
        h("span.grow"),
        button("", "Cancel", cancel),
        h("button.primary", key, "Save metadata"),
      ),
    );
    rows.querySelector("textarea").focus();
  }

  async function store() {
    const entries = [...rows.children]
      .map(({ children: [name, value] }) => [name.value, value.value])
      .filter((entry) => entry.some(Boolean));
    const twice = entries.find(([name], i) => entries.findIndex(([other]) => other === name) < i);
    if (twice) throw new Error(`The key "${twice[0]}" is there twice.`);
    await call("PATCH", path, { metadata: Object.fromEntries(entries) });
    toast(`Saved the metadata of ${adapter.name}@${own.version}.`);
    await changed();
  }

  const form = actionForm("", store, place);
  show();
  return card(`About version ${own.version}`, form);
}
