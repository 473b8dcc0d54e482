// For the operator: the list of tenants, making one, and acting for one.

import { call, listAll } from "./api.js";
import {
  actionForm,
  button,
  card,
  field,
  fill,
  h,
  loadInto,
  modal,
  row,
  select,
  table,
} from "./dom.js";
import { count, size } from "./format.js";
import { showSecret } from "./keys.js";
import { QUOTAS, describeQuota } from "./quotas.js";
import { actFor } from "./session.js";

const LISTED = 200;

export async function tenantsView(app, at, signal) {
  const [tenants, place] = [await listAll("admin/tenants"), h("div.stack")];
  const filter = h("input", {
    type: "search",
    placeholder: "Filter",
    "aria-label": "Filter tenants",
    oninput: draw,
  });
  const headings = [
    ["Tenant", ".name"],
    ...["Weight", "Keys", "Adapters", "Stored"].map((label, i) => [
      label,
      i === 2 ? ".number" : ".number.wide",
    ]),
    ["Quotas", ".words.wide"],
    ["", ".actions"],
  ];

  function draw() {
    const found = tenants.filter(({ name }) =>
      name.toLowerCase().includes(filter.value.trim().toLowerCase()),
    );
    const rows = found.slice(0, LISTED).map(({ name, weight, keys, storage, quota }) =>
      row(
        h("a", { href: `#/tenants/${name}` }, name),
        weight,
        keys.length,
        storage.adapters.toLocaleString(),
        size(storage.bytes),
        h("span.note", describeQuota(quota)),
        button(".small", "Act for", () => actFor(name), { "aria-label": `Act for ${name}` }),
      ),
    );
    fill(
      place,
      rows.length ? table(headings, rows) : h("p.note", "No name matches."),
      found.length > LISTED && h("p.note", `${found.length - LISTED} more: filter to find them.`),
    );
  }

  draw();
  return h(
    "div",
    h("h1", "Tenants"),
    card(
      count(tenants.length, "tenant"),
      h("div.aside", { hidden: tenants.length < 8 }, filter),
      place,
    ),
    card("New tenant", newTenant(signal)),
  );
}

function newTenant(signal) {
  const name = h("input", {
    required: true,
    pattern: "[A-Za-z0-9][A-Za-z0-9._\\-]{0,63}",
    title: "Up to 64 letters, digits, '.', '_' and '-', the first a letter or digit",
    spellcheck: "false",
    autocomplete: "off",
  });
  const terms = termsFields({ weight: 1, quota: {} });

  async function make() {
    const made = await call("POST", "admin/tenants", { name: name.value, ...terms.changes() });
    await showSecret(`The first key of ${made.name}`, made.api_key);
    if (!signal.aborted) location.hash = `#/tenants/${made.name}`;
  }

  return actionForm(
    "",
    make,
    h("div.fields", field("Name", name), terms.fields),
    terms.note,
    h("div.row", h("button.primary", "Make the tenant")),
  );
}

/** Returns the fields of a weight and quotas. `changes()` has only those that were edited. */
export function termsFields({ weight, quota }) {
  const share = h("input", {
    type: "number",
    required: true,
    min: 0.001,
    max: 1e6,
    step: "any",
    value: weight,
  });
  const limits = Object.entries(QUOTAS).map(([name, { label, field: caption, unit, least }]) => {
    const value = quota[name] == null ? "" : quota[name] / unit;
    const input = h("input", {
      type: "number",
      min: least,
      step: unit > 1 ? "any" : 1,
      value,
      placeholder: "No limit",
    });
    return { name, unit, input, element: field(caption ?? label, input) };
  });
  const edited = (input) => input.value !== input.defaultValue;
  const changes = () => ({
    ...(edited(share) && { weight: Number(share.value) }),
    quota: Object.fromEntries(
      limits
        .filter(({ input }) => edited(input))
        .map(({ name, unit, input }) => [
          name,
          input.value ? Math.round(input.value * unit) : null,
        ]),
    ),
  });
  return {
    fields: [field("Weight", share), limits.map(({ element }) => element)],
    note: h(
      "p.note",
      "The weight is its share of a busy pipeline. Leave a quota empty for no limit.",
    ),
    changes,
  };
}

export function switchTenant(app) {
  return modal("Act for a tenant", (close) => {
    const place = h("div");
    loadInto(place, "Loading tenants…", async () => {
      const chosen = select((await listAll("admin/tenants")).map(({ name }) => [name, name]));
      chosen.value = app.deployment.tenant;
      requestAnimationFrame(() => chosen.focus());
      return actionForm(
        "",
        async () => actFor(chosen.value),
        field("Tenant", chosen),
        h(
          "p.note",
          "You will see its adapters, usage and audit trail. Your changes are recorded there as the admin's.",
        ),
        h(
          "div.row.end",
          button("", "Cancel", () => close()),
          h("button.primary", "Switch"),
        ),
      );
    });
    return place;
  });
}
