// A tenant's audit trail in words, the newest first.

import { call } from "./api.js";
import { actionForm, card, fill, h, row, table } from "./dom.js";
import { split, versions, when } from "./format.js";
import { describeQuota } from "./quotas.js";

const ACTIONS = {
  register: "Registered",
  change: "Changed",
  rollback: "Rolled back",
  delete: "Deleted from",
  download: "Downloaded",
  accept_coverage: "Accepted the partial coverage of",
  set_metadata: "Set the metadata of",
  create_tenant: "Made the tenant",
  change_tenant: "Changed the tenant",
  delete_tenant: "Deleted the tenant",
  add_key: "Added a key",
  rotate_key: "Rotated a key",
  revoke_key: "Revoked a key",
};
const FACTS = {
  traffic: (traffic) => `calls go to ${split(traffic)}`,
  removed: (numbers) => `deleted ${versions(numbers)}`,
  pinned: (pinned) => (pinned ? "pinned" : "not pinned"),
  keep_versions: (kept) => `keeps ${kept ? `the newest ${kept}` : "all versions"}`,
  digest: (digest) => `digest ${digest.slice(7, 15)}`,
  quota: describeQuota,
  key: (id) => `made ${id}`,
  revoked: (ids) => `revoked ${ids.join(", ")}`,
};

export async function auditView() {
  return h("div", h("h1", "Audit trail"), await auditCard("v1", 50));
}

/** `root` is the tenant's own part of the API, or the admin's. */
export async function auditCard(root, limit) {
  const [entries, place] = [[], h("div")];
  const older = h("button.small", "Show older");

  async function more() {
    const query = new URLSearchParams({
      order: "desc",
      limit,
      ...(entries.length && { after: entries.at(-1).id }),
    });
    const page = await call("GET", `${root}/audit?${query}`);
    entries.push(...page.data);
    const headings = ["When", "Who", ["What", ".words"], ["Details", ".words"]];
    fill(
      place,
      entries.length ? table(headings, entries.map(line)) : h("p.note", "Nothing has changed yet."),
    );
    older.hidden = !page.has_more;
  }

  await more();
  return card(
    "Changes, the newest first",
    actionForm(".stacked", more, place, h("div.row", older)),
  );
}

/** An action or a fact that has no words here is shown as the API names it. */
function line({ id, time, actor, action, adapter, version, ...facts }) {
  const object = adapter && [" ", h("code", version ? `${adapter}@${version}` : adapter)];
  const details = Object.entries(facts).map(([name, value]) =>
    FACTS[name]
      ? FACTS[name](value)
      : `${name} ${typeof value === "object" ? JSON.stringify(value) : value}`,
  );
  return row(
    h("span", { title: id }, when(time)),
    h("code", actor),
    [ACTIONS[action] ?? action, object],
    h("span.note", details.join("; ")),
  );
}
