// A command that calls the version on the page, with the kind of key that is signed in.

import { card, h } from "./dom.js";
import { TASKS } from "./tasks.js";

export function exampleCard(app, adapter) {
  const { name, version, traffic } = adapter;
  if (adapter.refused || adapter.failure)
    return card("Call it", h("p.note", `Calls to ${name}@${version} fail, as its verdict says.`));
  const barred = adapter.versions.some((one) => one.refused && one.version in traffic);
  const model = version in traffic && !barred ? name : `${name}@${version}`;
  const { role, tenant } = app.deployment;
  const [path, body] = TASKS[adapter.task].example(adapter, app.deployment);
  const lines = [
    `curl ${new URL(path, location)}`,
    role === "tenant" && '-H "Authorization: Bearer $LORAFLEET_API_KEY"',
    role === "admin" && '-H "Authorization: Bearer $LORAFLEET_ADMIN_KEY"',
    role === "admin" && `-H "X-Lorafleet-Tenant: ${tenant}"`,
    '-H "Content-Type: application/json"',
    `-d '${JSON.stringify({ model, ...body })}'`,
  ];
  return card(
    "Call it",
    h("pre", { tabindex: 0 }, lines.filter(Boolean).join(" \\\n  ")),
    model !== name && h("p.note", "With its number, a version answers whatever its traffic."),
  );
}
