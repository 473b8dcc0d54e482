// What an upload and a mix have in common: a name, the traffic, the verdict, and what came of it.

import { NAME_RULE, isName, readAdapter } from "./api.js";
import { agreedTo, whatHappened } from "./changes.js";
import { act, button, card, field, fill, h, select, toast } from "./dom.js";
import { verdict } from "./verdict.js";

const ALL = "All of them will go to what you register, even if that is one of its versions already";
// By the value of `activate`: its label, and where the calls will go.
const TRAFFIC = {
  "": [
    "Serve it, unless a fuller one serves",
    `${ALL}, unless it applies only in part or has no effect and would displace a full one.`,
  ],
  true: ["Serve it in any case", `${ALL}.`],
  false: ["Give it no traffic yet", null],
};

/**
 * Returns a form around `source`. Its `check()` throws if there is nothing to send yet, and its
 * `send(name, query, status)` returns `{created, report}`, or null if it was cancelled.
 */
export function registration(app, source, givenName, signal) {
  const [status, result, hint] = [h("div"), h("div"), h("small")];
  const name = h("input", {
    value: givenName,
    maxlength: 128,
    spellcheck: "false",
    autocomplete: "off",
  });
  const strict = h("input", { type: "checkbox" });
  const activate = select(Object.entries(TRAFFIC).map(([value, [label]]) => [value, label]));

  function checkName() {
    const known = app.adapters?.some((adapter) => adapter.name === name.value);
    name.setCustomValidity(isName(name.value) ? "" : NAME_RULE);
    fill(
      hint,
      known ? "This adds a version to that adapter." : "What requests give as their model.",
    );
  }

  function agreed(target) {
    const [, moves] = TRAFFIC[activate.value];
    const change = { adds: true, ...(moves && { traffic: {} }) };
    return agreedTo(target, change, {
      question: `Register under ${target}?`,
      verb: "Register",
      moves,
    });
  }

  async function send(dryRun) {
    source.check();
    if (!form.reportValidity()) return;
    const target = name.value;
    const query = {
      dry_run: dryRun,
      strict: strict.checked,
      ...(activate.value && { activate: activate.value }),
    };
    const consent = dryRun || (await agreed(target));
    if (!consent) return;
    fill(result);
    try {
      const sent = await source.send(target, query, status);
      if (!sent) return;
      if (dryRun) return show(verdict(sent.report), "This was only a check: nothing is stored.");
      await announce(sent, consent.before);
    } catch (error) {
      if (signal.aborted) return toast(`${target} was not registered. ${error.message}`);
      if (!error.report) throw error;
      show(verdict(error.report, error), "Nothing is stored, and what was serving still is.");
    } finally {
      fill(status);
    }
  }

  async function announce({ created, report }, before) {
    const reference = `${report.name}@${report.version}`;
    const traffic = await readAdapter(report.name).then(
      (after) => whatHappened(before, after),
      (error) => `Its traffic could not be read. ${error.message}`,
    );
    toast(`${created ? `Registered ${reference}.` : `This content is ${reference}.`} ${traffic}`);
    if (signal.aborted) app.refresh();
    else location.hash = `#/adapters/${reference}`;
  }

  function show(content, note) {
    fill(result, card("Verdict", content, h("p.note", note)));
    result.scrollIntoView({ block: "nearest" });
  }

  const submit = (dryRun) => (event) => {
    event.preventDefault();
    act(form, status, () => send(dryRun));
  };
  const form = h(
    "form.card",
    { novalidate: true, onsubmit: submit(false), oninput: () => fill(result) },
    source.element,
    h("div.pair", h("div", field("Name", name), hint), field("Traffic", activate)),
    h(
      "div.row",
      h("button.primary", "Register"),
      button("", "Check only", submit(true)),
      h("label.tick", strict, "Refuse it unless all of it applies"),
    ),
    status,
  );
  name.addEventListener("input", checkName);
  checkName();
  return { form, result, status, name, checkName };
}
