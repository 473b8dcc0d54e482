// Adding an adapter, or a version of one, from its files.

import { upload } from "./api.js";
import { busy, button, fill, h, problem, toast } from "./dom.js";
import { choose, fromInput, joined, suggestName } from "./files.js";
import { count, size } from "./format.js";
import { registration } from "./registration.js";

export function addView(app, { name: givenName }, signal) {
  const first = app.adapters?.length === 0;
  if (!app.manages) {
    const why = "This key can try adapters, but not add or change them. That takes a manage key.";
    return h("div", h("h1", first ? "No adapters yet" : "Choose an adapter"), h("p.note", why));
  }
  let [files, parts, nameIsOwn] = [[], [], Boolean(givenName)];
  const chosen = h("div.chosen");

  function take(given) {
    if (form.ariaBusy) return toast("Wait for this upload, or cancel it.");
    hold(joined(files, given, app.deployment));
    if (!parts.length) return fill(status, problem(new Error("That holds no files.")));
    if (!nameIsOwn) name.value = suggestName(files);
    checkName();
    name.focus();
  }

  function hold(all) {
    [files, parts] = [all, all.length ? choose(all, app.deployment) : []];
    const left = files.length - parts.length;
    const clear = () => {
      hold([]);
      form.querySelector("button").focus();
    };
    const listed = parts
      .slice(0, 6)
      .map(({ path, file }) =>
        h("li", h("code", path), h("span", file.size ? size(file.size) : "")),
      );
    const rest = h(
      "small.grow",
      parts.length > 6 && `And ${parts.length - 6} more. `,
      left > 0 && `${count(left, "other file")} will stay on your machine.`,
    );
    fill(result);
    fill(status);
    fill(
      chosen,
      parts.length > 0 && [h("ul", listed), h("div.row", rest, button(".small", "Clear", clear))],
    );
  }

  function picker(label, attributes) {
    const onchange = () => {
      if (input.files.length) take(fromInput(input));
      input.value = ""; // so that the same folder can be chosen again
    };
    const input = h("input", { type: "file", hidden: true, onchange, ...attributes });
    return [button("", label, () => input.click()), input];
  }

  function check() {
    if (!parts.length) throw new Error("Choose the adapter's folder or archive first.");
  }

  async function send(target, query, place) {
    const [cancel, doing] = [new AbortController(), busy("Sending…")];
    const bar = h("progress", { "aria-label": "Upload" });
    const stop = button(".cancel", "Cancel", () => cancel.abort());
    const onProgress = (sent, total) => {
      if (sent < total) return Object.assign(bar, { max: total, value: sent });
      bar.removeAttribute("value");
      fill(doing, "Checking every tensor…");
      stop.remove(); // the server has it all, and would go on
    };
    fill(place, h("div.row", doing, bar, stop));
    return upload(target, parts, query, onProgress, cancel.signal).catch((error) => {
      if (!cancel.signal.aborted) throw error;
      toast("The upload is cancelled.");
      return null;
    });
  }

  const element = h(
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
  );
  const source = { element, check, send };
  const { form, result, status, name, checkName } = registration(app, source, givenName, signal);
  name.addEventListener("input", () => (nameIsOwn = Boolean(name.value)));
  addEventListener("dropped", (event) => take(event.detail), { signal });
  addEventListener("beforeunload", (event) => form.ariaBusy && event.preventDefault(), { signal });

  const { model, max_lora_rank: rank, lora_target_modules: targets } = app.deployment;
  const where = targets.join() === "all" ? "any module" : targets.join(", ");
  const known = app.adapters?.some((adapter) => adapter.name === givenName);
  const title = first ? "Add your first adapter" : "Add an adapter";
  return h(
    "div",
    h("h1", known ? `New version of ${givenName}` : title),
    h("p.note", `This deployment serves adapters of ${model}, up to rank ${rank}, on ${where}.`),
    form,
    result,
  );
}
