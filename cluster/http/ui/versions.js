// An adapter's versions, the traffic between them, and how many are kept.

import { adapterPath, call } from "./api.js";
import { agreedTo, deletions, whatHappened } from "./changes.js";
import {
  actionForm,
  button,
  card,
  chip,
  confirmed,
  field,
  fill,
  h,
  meter,
  row,
  table,
  toast,
} from "./dom.js";
import { count, shares, size, split, when } from "./format.js";

const LISTED = 20;
const FINEST = 10_000; // parts of a percent, since the API takes whole weights up to a million
const HEADINGS = [
  "Version",
  "Traffic",
  ["Added", ".wide"],
  ["Size", ".wide"],
  ["Digest", ".wide"],
  ["", ".actions"],
];

/** `changed()` draws the page again from the server's state. */
export function versionsCard(app, adapter, changed) {
  const [{ name }, traffic] = [adapter, shares(adapter.traffic)];
  const [place, footer, inputs] = [h("div"), h("div.row.end"), new Map()];

  /** Makes a change once it is agreed to, and says what came of it. */
  async function make(change, words, ...request) {
    const consent = await agreedTo(name, change, words);
    if (!consent) return;
    toast(whatHappened(consent.before, await call(...request)));
    await changed();
  }

  function move(weights, verb, shown, ...request) {
    const moves = `They will go to ${split(weights)}.`;
    return make(
      { traffic: weights },
      { question: `Move the traffic of ${name}?`, verb, moves, shown },
      ...request,
    );
  }

  const setTraffic = (weights, verb, shown) =>
    move(weights, verb, shown, "PATCH", adapterPath(name), { traffic: weights });

  // It names the version, so that a page that is out of date does what its button says.
  const rollBack = (number) =>
    move({ [number]: 100 }, "Roll back", adapter, "POST", `${adapterPath(name, number)}:rollback`);

  async function remove(number) {
    const consequences = [
      "Its files are removed, and its number is never used again.",
      number === adapter.rolls_back_to && "It is the version that a rollback would go to.",
    ];
    if (!(await confirmed(`Delete ${name}@${number}?`, consequences, "Delete"))) return;
    await call("DELETE", adapterPath(name, number));
    toast(`Deleted ${name}@${number}.`);
    await changed();
  }

  /** Returns the typed shares as whole weights, and the percentage that they add up to. */
  function wanted() {
    const fine = [...inputs]
      .map(([number, input]) => [number, Math.round(Number(input.value) * FINEST)])
      .filter(([, weight]) => weight);
    let unit = FINEST;
    while (fine.some(([, weight]) => weight % unit)) unit /= 10;
    const total = fine.reduce((sum, [, weight]) => sum + weight, 0) / FINEST;
    return [Object.fromEntries(fine.map(([number, weight]) => [number, weight / unit])), total];
  }

  function review() {
    const [weights, total] = wanted();
    const edited = [...inputs].some(([n, input]) => Number(input.value) !== (traffic[n] ?? 0));
    const discard = () => {
      form.reset();
      form.querySelector("input").focus();
      review();
    };
    const words =
      total === 100
        ? [`Calls will go to ${split(weights)}. `, deletions(adapter, { traffic: weights })]
        : `The shares add up to ${total}%, and must make 100%.`;
    form.toggleAttribute("data-edited", edited);
    fill(
      footer,
      edited && [
        h("span.note", { role: "status" }, words),
        button("", "Discard", discard),
        h("button.primary", { disabled: total !== 100 }, "Apply traffic"),
      ],
    );
  }

  function line({ version: number, created, bytes, digest, refused }) {
    const share = traffic[number] ?? 0;
    const input = h("input.number", {
      type: "number",
      min: 0,
      max: 100,
      step: "any",
      value: share,
      "aria-label": `Traffic of version ${number}`,
    });
    if (!inputs.has(number)) inputs.set(number, input);
    const back = number === adapter.rolls_back_to;
    const serve = () =>
      form.run(() => (back ? rollBack(number) : setTraffic({ [number]: 100 }, "Serve")));
    const link = {
      href: `#/adapters/${name}@${number}`,
      "aria-current": number === adapter.version && "true",
    };
    return row(
      [h("a", link, `Version ${number}`), refused && [" ", chip(".bad", "Barred", refused.code)]],
      h(
        "div.share",
        meter(share, 100, refused ? ".bad" : ""),
        app.manages ? inputs.get(number) : share,
        "%",
      ),
      when(created),
      size(bytes),
      h("code", { title: digest }, digest.slice(7, 15)),
      app.manages && [
        share < 100 &&
          !refused &&
          button(".small", back ? "Roll back" : "Serve", serve, {
            "aria-label": `${back ? "Roll back to" : "Serve"} version ${number}`,
          }),
        !share &&
          adapter.versions.length > 1 &&
          button(".small.quiet", "Delete", () => form.run(() => remove(number)), {
            "aria-label": `Delete version ${number}`,
          }),
      ],
    );
  }

  function list(most) {
    const notable = [adapter.version, adapter.rolls_back_to];
    const shown = adapter.versions
      .toReversed()
      .filter(({ version }, i) => i < most || version in traffic || notable.includes(version));
    const left = adapter.versions.length - shown.length;
    const more = () => {
      list(10 * most);
      place.querySelectorAll("tbody a")[most].focus();
    };
    fill(
      place,
      table(HEADINGS, shown.map(line)),
      left > 0 && button(".small", `Show older (${left} left)`, more),
    );
  }

  function keeping() {
    const kept = adapter.keep_versions;
    if (!app.manages)
      return (
        kept && h("p.note", `It keeps its newest ${count(kept, "version")}, and any with traffic.`)
      );
    const input = h("input.number", {
      type: "number",
      min: 1,
      max: 1e6,
      value: kept,
      placeholder: "all",
      "data-key": "keep",
    });
    const save = h("button.small", { hidden: true, "aria-label": "Save how many to keep" }, "Save");
    async function work() {
      const keep = input.value ? Number(input.value) : null;
      const words = { question: `Keep fewer versions of ${name}?`, verb: "Delete" };
      await make({ keep }, words, "PATCH", adapterPath(name), { keep_versions: keep });
    }
    const own = actionForm(
      "",
      work,
      h(
        "div.row.inline",
        field("Versions to keep", input),
        save,
        h("span.note", "Older ones are deleted, unless they have traffic."),
      ),
    );
    own.addEventListener(
      "input",
      () => (save.hidden = !own.toggleAttribute("data-edited", input.value !== input.defaultValue)),
    );
    return own;
  }

  async function apply() {
    const [weights, total] = wanted();
    if (form.hasAttribute("data-edited") && total === 100)
      await setTraffic(weights, "Apply traffic", adapter);
  }

  const back = adapter.versions.find(
    (one) => one.version === adapter.rolls_back_to && !one.refused,
  );
  const form = actionForm(
    "",
    apply,
    place,
    footer,
    app.manages &&
      back &&
      h("p.note", `Roll back gives all traffic to version ${back.version} at once.`),
  );
  form.addEventListener("input", review);
  list(LISTED);
  return card("Versions", form, keeping());
}
