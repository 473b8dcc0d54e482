// Adding an adapter, or a version of one.

import { NAME_RULE, isName, upload } from "./api.js";
import {
  act,
  busy,
  button,
  card,
  count,
  field,
  fill,
  h,
  problem,
  select,
  size,
  toast,
} from "./dom.js";
import { choose, fromInput, suggestName } from "./files.js";
import { verdict } from "./verdict.js";

export function addView(app, givenName, signal) {
  if (!app.manages) {
    const why = "This key can try adapters, but not add or change them. That takes a manage key.";
    return h(
      "div",
      h("h1", app.adapters.length ? "Choose an adapter" : "No adapters yet"),
      h("p.note", why),
    );
  }
  let parts = [];
  let nameIsOwn = Boolean(givenName);
  const [chosen, status, result, hint] = [h("div.chosen"), h("div"), h("div"), h("small")];
  const name = h("input", {
    value: givenName,
    maxlength: 128,
    spellcheck: "false",
    autocomplete: "off",
  });
  const strict = h("input", { type: "checkbox" });
  const activate = select([
    ["", "Serve it, unless it would displace a fuller one"],
    ["true", "Serve it in any case"],
    ["false", "Give it no traffic yet"],
  ]);

  function checkName() {
    const known = app.adapters.some((adapter) => adapter.name === name.value);
    name.setCustomValidity(isName(name.value) ? "" : NAME_RULE);
    fill(
      hint,
      known ? "This adds a version to that adapter." : "What requests give as their model.",
    );
  }

  function take(files) {
    if (form.ariaBusy) return toast("Wait for this upload, or cancel it.");
    parts = choose(files, app.deployment);
    fill(result);
    fill(status, !parts.length && problem(new Error("That holds no files.")));
    const left = files.length - parts.length;
    fill(
      chosen,
      h(
        "ul",
        parts
          .slice(0, 6)
          .map(({ path, file }) =>
            h("li", h("code", path), h("span", file.size ? size(file.size) : "")),
          ),
      ),
      parts.length > 6 && h("small", `And ${parts.length - 6} more. `),
      left > 0 && h("small", `${count(left, "other file")} will stay on your machine.`),
    );
    if (!parts.length) return;
    if (!nameIsOwn) name.value = suggestName(files);
    checkName();
    name.focus();
  }

  function picker(label, attributes) {
    const onchange = () => {
      if (input.files.length) take(fromInput(input));
      input.value = ""; // so that the same folder can be chosen again
    };
    const input = h("input", { type: "file", hidden: true, onchange, ...attributes });
    return [button("", label, () => input.click()), input];
  }

  async function send(dryRun) {
    if (!parts.length) throw new Error("Choose the adapter's folder or archive first.");
    if (!form.reportValidity()) return;
    const [cancel, bar, doing] = [
      new AbortController(),
      h("progress", { "aria-label": "Upload" }),
      busy("Sending…"),
    ];
    const query = {
      dry_run: dryRun,
      strict: strict.checked,
      ...(activate.value && { activate: activate.value }),
    };
    const stop = button(".cancel", "Cancel", () => cancel.abort());
    const onProgress = (sent, total) => {
      if (sent < total) return Object.assign(bar, { max: total, value: sent });
      bar.removeAttribute("value");
      fill(doing, "Checking every tensor…");
      stop.remove(); // the server has it all, and would go on
    };
    fill(result);
    fill(status, h("div.row", doing, bar, stop));
    try {
      const { created, report } = await upload(name.value, parts, query, onProgress, cancel.signal);
      if (dryRun) return show(verdict(report), "This was only a check: nothing is stored.");
      const reference = `${report.name}@${report.version}`;
      const traffic = report.refused
        ? "The server's flags bar it, so calls to it fail."
        : report.active
          ? "It is serving."
          : "It has no traffic yet.";
      toast(
        `${created ? `Registered ${reference}.` : `${reference} has this content already.`} ${traffic}`,
      );
      if (signal.aborted) app.refresh();
      else location.hash = `#/adapters/${reference}`;
    } catch (error) {
      if (cancel.signal.aborted) return toast("The upload is cancelled.");
      if (signal.aborted) return toast(`${name.value} was not registered. ${error.message}`);
      if (!error.report) throw error;
      show(verdict(error.report, error), "Nothing is stored, and what was serving still is.");
    } finally {
      fill(status);
    }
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
    { novalidate: true, onsubmit: submit(false) },
    h(
      "div.drop",
      h("p.lead", "Drop an adapter's folder or zip here"),
      h(
        "p.note",
        "The one that PEFT's save_pretrained wrote. Only the files that are needed are sent.",
      ),
      h(
        "div.row",
        picker("Choose a folder", { webkitdirectory: true }),
        picker("Choose a zip or files", { multiple: true }),
      ),
      chosen,
    ),
    h("div.pair", h("div", field("Name", name), hint), field("Traffic", activate)),
    h(
      "div.row",
      h("button.primary", "Register"),
      button("", "Check only", submit(true)),
      h("label.tick", strict, "Refuse it unless all of it applies"),
    ),
    status,
  );
  name.addEventListener("input", () => {
    nameIsOwn = Boolean(name.value);
    checkName();
  });
  checkName();
  addEventListener("dropped", (event) => take(event.detail), { signal });
  addEventListener("beforeunload", (event) => form.ariaBusy && event.preventDefault(), { signal });

  const { model, max_lora_rank: rank, lora_target_modules: targets } = app.deployment;
  const where = targets.join() === "all" ? "any module" : targets.join(", ");
  return h(
    "div",
    h(
      "h1",
      givenName
        ? `New version of ${givenName}`
        : app.adapters.length
          ? "Add an adapter"
          : "Add your first adapter",
    ),
    h("p.note", `This deployment serves adapters of ${model}, up to rank ${rank}, on ${where}.`),
    form,
    result,
  );
}
