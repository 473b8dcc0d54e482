// One adapter: how it stands, a version's verdict, a place to try it, and its versions.

import { adapterPath, call, forPeople, readAdapter } from "./api.js";
import { compareCard } from "./compare.js";
import { act, button, card, chip, confirmed, fill, h, notice, problem, toast } from "./dom.js";
import { exampleCard } from "./example.js";
import { count } from "./format.js";
import { keepingFocus, morph, poll } from "./live.js";
import { metadataCard } from "./metadata.js";
import { claimAddress } from "./session.js";
import { RECENT_MINUTES, standing } from "./standing.js";
import { readStats, statsCard } from "./stats.js";
import { verdict } from "./verdict.js";
import { versionsCard } from "./versions.js";

const POLL_SECONDS = 10;

export async function adapterView(app, { name, version }, signal) {
  const [title, state, alarms, errors] = [h("div.row.top"), h("span"), h("div.stack"), h("div")];
  const [judged, trying, versions, about, example] = Array.from({ length: 5 }, () => h("div"));
  const stats = statsCard(name);
  const view = h(
    "div",
    title,
    alarms,
    errors,
    judged,
    trying,
    versions,
    stats.element,
    about,
    example,
  );
  let shown,
    comparison,
    reads = 0;

  /** Reads the adapter again. The page stays on its version for as long as that exists. */
  async function refresh(options, byItself) {
    const [own, number] = [++reads, shown?.version ?? version];
    const adapter = await readAdapter(name, number, options).catch((error) => {
      if (error.status !== 404 || !number) throw error;
      return readAdapter(name, null, options);
    });
    const recent = await readStats(name, RECENT_MINUTES, options).catch((error) => ({ error }));
    if (signal.aborted || own !== reads) return;
    if (number && adapter.version !== Number(number)) {
      const instead = `This is version ${adapter.version}.`;
      fill(
        errors,
        notice(".warn", `${name} has no version ${number}: it may have been deleted. ${instead}`),
      );
    }
    if (number && (!byItself || adapter.version !== Number(number)))
      claimAddress(`#/adapters/${name}@${adapter.version}`);
    showStanding(standing(app, adapter, recent));
    if (!(byItself && (isSame(adapter, shown) || isBeingEdited())))
      keepingFocus(view, () => draw(adapter), "[aria-label=Versions] [aria-current]");
    await stats.show(adapter, options);
  }

  const changed = () => Promise.all([refresh(), app.refresh()]);

  const isBeingEdited = () =>
    document.querySelector("dialog") || view.querySelector("[aria-busy], [data-edited]");

  function showStanding({ tone, label, reasons }) {
    morph(state, chip(tone, label));
    morph(
      alarms,
      h(
        "div.stack",
        reasons.map((words) => notice(tone, words)),
      ),
    );
  }

  function draw(adapter) {
    if (comparison?.fits(adapter)) comparison.offer(adapter);
    else {
      comparison?.stop();
      comparison = compareCard(app, adapter, signal);
      fill(trying, comparison.element);
    }
    shown = adapter;
    fill(title, heading(adapter));
    fill(judged, card(`Verdict on version ${adapter.version}`, judgement(adapter)));
    fill(versions, versionsCard(app, adapter, changed));
    fill(about, metadataCard(app, adapter, changed));
    fill(example, exampleCard(app, adapter));
  }

  /** The verdict. On a version that the server's flags bar, it has what its owner can do. */
  function judgement(adapter) {
    if (adapter.failure) return problem(adapter.failure, () => act(view, errors, changed));
    if (!adapter.refused) return verdict(adapter);
    const { code } = adapter.refused;
    const mendable = code === "partial_coverage" && !app.deployment.lora_strict_loading;
    const cause = mendable ? adapter.warnings.find((one) => one.code === code) : adapter.refused;
    const message = `The server's flags have changed, and calls to it fail. ${forPeople(cause.message)}`;
    const accept = () =>
      act(remedy, errors, async () => {
        await call("PATCH", adapterPath(name, adapter.version), { accept_coverage: true });
        toast(`${name}@${adapter.version} answers again, without the skipped modules.`);
        await changed();
      });
    const remedy = h("div.row.end", button(".primary", "Accept partial coverage", accept));
    return [verdict(adapter, { code, message }, "Barred"), mendable && app.manages && remedy];
  }

  function heading(adapter) {
    const pin = () =>
      act(title, errors, async () => {
        await call("PATCH", adapterPath(name), { pinned: !adapter.pinned });
        toast(adapter.pinned ? `${name} is no longer pinned.` : `${name} now stays in a slot.`);
        await changed();
      });
    const remove = () =>
      act(title, errors, async () => {
        const all = count((await readAdapter(name)).versions.length, "version");
        const loss = `This removes ${all} for good, and calls to ${name} will fail.`;
        if (signal.aborted || !(await confirmed(`Delete ${name}?`, loss, "Delete"))) return;
        await call("DELETE", adapterPath(name));
        toast(`Deleted ${name}.`);
        if (!signal.aborted) location.hash = "#/add";
      });
    return [
      h("h1", name),
      state,
      adapter.pinned && chip("", "Pinned"),
      h("span.grow"),
      app.manages &&
        h(
          "div.row",
          h("a.button", { href: `#/add/${name}` }, "New version"),
          Object.keys(adapter.traffic).length > 0 &&
            button("", adapter.pinned ? "Unpin" : "Pin", pin, {
              "data-key": "pin",
              title: "A pinned adapter stays in a slot, so no request waits for it to load",
            }),
          button(".quiet", "Delete", remove, { "aria-label": `Delete ${name}` }),
        ),
    ];
  }

  try {
    await refresh();
  } catch (error) {
    if (error.status !== 404) throw error;
    const add = app.manages && h("a", { href: `#/add/${name}` }, "Add one of that name");
    return h(
      "div",
      h("h1", name),
      notice(".warn", "There is no such adapter. It may have been deleted. ", add),
    );
  }
  const again = async (options) => {
    const before = shown;
    app.deployment = await call("GET", "v1/deployment", null, options);
    await refresh(options, true);
    if (shown !== before) await app.refresh();
  };
  poll(POLL_SECONDS, signal, again, (error) => {
    const reasons = [`This page is out of date. ${error.message}`];
    showStanding({ tone: ".warn", label: error.status === 404 ? "Deleted" : "Not known", reasons });
  });
  return view;
}

/** Where a version is resident changes all the time, and is not drawn. */
const isSame = (a, b) =>
  JSON.stringify({ ...a, resident: null }) === JSON.stringify({ ...b, resident: null });
