// For the operator: a tenant's API keys. A secret is shown once, and kept nowhere.

import { call, tenantPath } from "./api.js";
import {
  actionForm,
  button,
  card,
  confirmed,
  field,
  fill,
  h,
  modal,
  row,
  select,
  table,
  toast,
} from "./dom.js";
import { when } from "./format.js";

const SCOPES = [
  ["generate", "generate: call and list adapters"],
  ["manage", "manage: also change them"],
];

export function keysCard(tenant, changed) {
  const path = `${tenantPath(tenant.name)}/keys`;
  const [scope, label] = [select(SCOPES), h("input", { maxlength: 200, autocomplete: "off" })];

  async function issue(route, body) {
    const key = await call("POST", route, body);
    await showSecret(`The new ${key.scope} key of ${tenant.name}`, key.api_key);
    await changed();
  }

  async function rotate({ id }) {
    const consequences = [
      "Calls with it fail at once, and a new key takes its place.",
      "To leave no gap, add a key instead, move the clients to it, and then revoke this one.",
    ];
    if (await confirmed(`Rotate ${id}?`, consequences, "Rotate"))
      await issue(`${path}/${id}:rotate`);
  }

  async function revoke({ id }) {
    const last = tenant.keys.length === 1 && `It is the last stored key of ${tenant.name}.`;
    if (!(await confirmed(`Revoke ${id}?`, ["Calls with it fail at once.", last], "Revoke")))
      return;
    await call("DELETE", `${path}/${id}`);
    toast(`Revoked ${id}.`);
    await changed();
  }

  const action = (kind, verb, work, key) =>
    button(kind, verb, () => form.run(() => work(key)), { "aria-label": `${verb} ${key.id}` });
  const rows = tenant.keys.map((key) =>
    row(h("code", key.id), key.scope, key.label, when(key.created), [
      action(".small", "Rotate", rotate, key),
      action(".small.quiet", "Revoke", revoke, key),
    ]),
  );
  const form = actionForm(
    ".stacked",
    () => issue(path, { scope: scope.value, label: label.value }),
    rows.length
      ? table(["Id", "Scope", ["Label", ".words"], ["Made", ".wide"], ["", ".actions"]], rows)
      : h("p.note", "It has no stored keys."),
    h("div.row.bottom", field("Scope", scope), field("Label", label), h("button", "Add a key")),
  );
  return card("Keys", form);
}

export function showSecret(title, secret) {
  const [text, copied] = [h("pre.secret", secret), h("span.note.grow", { role: "status" })];

  async function copy() {
    getSelection().selectAllChildren(text);
    try {
      await navigator.clipboard.writeText(secret);
      fill(copied, "Copied.");
    } catch {
      fill(copied, "It is selected: copy it with the keyboard."); // plain HTTP has no clipboard
    }
  }

  return modal(title, (close) => [
    h("p", "It is shown only this once. The server keeps only its hash."),
    text,
    h(
      "div.row.end",
      copied,
      button("", "Copy", copy, { autofocus: true }),
      button(".primary", "Done", () => close()),
    ),
  ]);
}
