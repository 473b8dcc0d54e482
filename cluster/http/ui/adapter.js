// One adapter: its verdict, a comparison with the base, and its versions.

import { adapterPath, call, failing } from "./api.js";
import { compareCard } from "./compare.js";
import { act, button, card, confirmed, fill, h, problem, toast } from "./dom.js";
import { verdict } from "./verdict.js";
import { versionsCard } from "./versions.js";

export async function adapterView(app, name, version, signal) {
  const view = h("div");
  const errors = h("div");
  let comparing;

  async function draw(number) {
    const adapter = await call("GET", adapterPath(name, number)).catch(async (failure) => {
      // A damaged version has no report, and that is just when one wants to roll back.
      if (![500, 503].includes(failure.status)) throw failure;
      await app.refresh();
      const listed = app.adapters.find((entry) => entry.name === name);
      if (!listed) throw failure;
      return { ...listed, version: Number(number ?? listed.version), failure };
    });
    if (signal.aborted) return;
    comparing?.abort();
    comparing = new AbortController();
    fill(
      view,
      heading(adapter),
      errors,
      card(
        `Verdict on version ${adapter.version}`,
        adapter.failure
          ? problem(adapter.failure, () => act(view, errors, () => draw(number)))
          : adapter.refused
            ? barred(adapter)
            : verdict(adapter),
      ),
      compareCard(app, adapter, AbortSignal.any([signal, comparing.signal])),
      versionsCard(app, adapter, (next) => changed(next, "[aria-label=Versions] [aria-current]")),
      card("Call it", h("pre", { tabindex: 0 }, example(app, name))),
    );
  }

  /** Draws it all again, and puts the keyboard back where it was. */
  async function changed(number, focus) {
    await Promise.all([draw(number), app.refresh()]);
    if (signal.aborted) return;
    history.replaceState(null, "", `#/adapters/${name}${number ? `@${number}` : ""}`);
    view.querySelector(focus)?.focus();
  }

  /** The verdict on a version that the server's flags bar, with what its owner can do about it. */
  function barred(adapter) {
    const { code } = adapter.refused;
    const mendable = code === "partial_coverage" && !app.deployment.lora_strict_loading;
    const cause = mendable ? adapter.warnings.find((one) => one.code === code) : adapter.refused;
    const message = `The server's flags have changed, and calls to it fail. ${cause.message}`;
    const accept = () =>
      act(remedy, errors, async () => {
        await call("PATCH", adapterPath(name, adapter.version), { accept_coverage: true });
        toast(`${name}@${adapter.version} answers again, without the skipped modules.`);
        await changed(adapter.version, "[aria-label=Versions] [aria-current]");
      });
    const remedy = h("div.row.end", button(".primary", "Accept partial coverage", accept));
    return h("div", verdict(adapter, { code, message }, "Barred"), mendable && app.manages && remedy);
  }

  function heading(adapter) {
    const serving = Object.keys(adapter.traffic).length > 0;
    const pin = () =>
      act(top, errors, async () => {
        await call("PATCH", adapterPath(name), { pinned: !adapter.pinned });
        toast(adapter.pinned ? `${name} is no longer pinned.` : `${name} now stays in a slot.`);
        await changed(adapter.version, ".pin");
      });
    const remove = async () => {
      if (
        !(await confirmed(
          `Delete ${name}?`,
          "All its versions are removed, and requests for it will fail.",
          "Delete",
        ))
      )
        return;
      act(top, errors, async () => {
        await call("DELETE", adapterPath(name));
        toast(`Deleted ${name}.`);
        location.hash = "#/";
      });
    };
    const top = h(
      "div.row.top",
      h("h1", name),
      failing(adapter).length || (adapter.failure && adapter.version in adapter.traffic)
        ? h("span.chip.bad", "Failing")
        : serving
          ? h("span.chip.good", "Serving")
          : h("span.chip", "No traffic"),
      adapter.pinned && h("span.chip", "Pinned"),
      h("span.grow"),
      app.manages && [
        h("a.button", { href: `#/add/${name}` }, "New version"),
        serving &&
          button(".pin", adapter.pinned ? "Unpin" : "Pin", pin, {
            title: "A pinned adapter stays in a slot, so no request waits for it to load",
          }),
        button(".quiet", "Delete", remove, { "aria-label": `Delete ${name}` }),
      ],
    );
    return top;
  }

  await draw(version);
  return view;
}

function example(app, model) {
  const body = JSON.stringify({ model, messages: [{ role: "user", content: "Hello!" }] });
  const key = app.signedIn ? '\n  -H "Authorization: Bearer $LORAFLEET_API_KEY" \\' : "";
  return `curl ${new URL("v1/chat/completions", location)} \\${key}\n  -d '${body}'`;
}
