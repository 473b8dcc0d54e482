// For the operator: one tenant, with its terms, keys, usage and audit trail.

import { call, tenantPath } from "./api.js";
import { auditCard } from "./audit.js";
import { act, actionForm, button, card, confirmed, fill, h, notice, toast } from "./dom.js";
import { count } from "./format.js";
import { keysCard } from "./keys.js";
import { keepingFocus } from "./live.js";
import { actFor, credentials } from "./session.js";
import { termsFields } from "./tenants.js";
import { usageCards } from "./usage.js";

export async function tenantView(app, { name }, signal) {
  const [path, view, errors] = [tenantPath(name), h("div"), h("div")];

  async function draw() {
    const tenant = await call("GET", path);
    const as = { ...credentials(), tenant: name };
    const records = await Promise.all([usageCards(path, { as }), auditCard(path, 10)]);
    const cards = [card("Weight and quotas", terms(tenant)), keysCard(tenant, draw), records];
    keepingFocus(view, () => fill(view, top, errors, cards), "[aria-label=Keys] select");
  }

  function terms(tenant) {
    const { fields, note, changes } = termsFields(tenant);
    async function save() {
      await call("PATCH", path, changes());
      toast(`Saved the terms of ${name}.`);
      await draw();
    }
    for (const one of fields.flat()) one.lastChild.dataset.key = one.firstChild.textContent;
    return actionForm(
      "",
      save,
      h("div.fields", fields),
      h("div.row", h("button.primary", "Save"), note),
    );
  }

  async function remove() {
    const { keys, storage } = await call("GET", path);
    const consequences = [
      `This revokes ${count(keys.length, "key")} and deletes ${count(storage.adapters, "adapter")}, for good.`,
      "Its usage and audit trail can still be read through the API.",
    ];
    if (signal.aborted || !(await confirmed(`Delete the tenant ${name}?`, consequences, "Delete")))
      return;
    await call("DELETE", path);
    if (name === app.deployment.tenant) return actFor(undefined, "#/tenants", `Deleted ${name}.`);
    toast(`Deleted ${name}.`);
    if (!signal.aborted) location.hash = "#/tenants";
  }

  const top = h(
    "div.row.top",
    h("h1", name),
    h("span.grow"),
    button("", "Act for this tenant", () => actFor(name)),
    name !== "default" &&
      button(".quiet", "Delete", () => act(top, errors, remove), {
        "aria-label": `Delete ${name}`,
      }),
  );
  try {
    await draw();
  } catch (error) {
    if (error.status !== 404) throw error;
    const all = h("a", { href: "#/tenants" }, "See all tenants");
    return h(
      "div",
      h("h1", name),
      notice(".warn", "There is no such tenant. It may have been deleted. ", all),
    );
  }
  return view;
}
