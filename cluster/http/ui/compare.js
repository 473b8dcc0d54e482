// One input, and two models' answers to it side by side.

import { call } from "./api.js";
import { button, card, field, fill, h, problem, select } from "./dom.js";
import { TASKS } from "./tasks.js";

/** The card outlives changes to the adapter: `offer` gives it the versions that there are now. */
export function compareCard(app, adapter, signal) {
  const task = TASKS[adapter.task ?? "generate"];
  const { draft } = app; // it follows from one adapter to the next
  const reference = (number) => `${adapter.name}@${number}`;
  const outcome = h("p.note", { role: "status" }, task.hint);
  const sides = ["Left", "Right"].map((place) => side(place, task, forget));
  const prompt = h(
    "textarea",
    {
      rows: task.plainText ? 3 : 2,
      required: true,
      "aria-label": "Prompt",
      placeholder: task.placeholder,
    },
    draft.prompt,
  );
  const mode = select([
    ["chat", "A chat message"],
    ["text", task === TASKS.generate ? "Text to continue" : "Plain text"],
  ]);
  const tokens = h("input.number", { type: "number", min: 1, required: true, value: draft.tokens });
  const stop = button("", "Stop", () => running.abort(), { hidden: true });
  const start = h("button.primary", { title: "Ctrl+Enter" }, task.verb);
  let running, asked;
  mode.value = task === TASKS.generate ? draft.mode : "text";

  /** What was said of two answers is not left standing beside another model or input. */
  function forget() {
    asked = null;
    fill(outcome, task.hint);
  }

  function offer({ versions }) {
    const own = versions.map(({ version }) => reference(version)).reverse();
    const shown = reference(adapter.version);
    const base = task.withBase ? [[app.deployment.model, "Base model"]] : [];
    const choices = [...base, ...own.map((one) => [one, one])];
    sides[0].offer(choices, choices.find(([model]) => model !== shown)?.[0]);
    sides[1].offer(choices, shown);
  }

  async function compare(event) {
    event.preventDefault();
    running?.abort();
    const own = (running = new AbortController());
    const until = AbortSignal.any([own.signal, signal]);
    const given = (asked = { prompt: prompt.value, mode: mode.value, tokens: tokens.value });
    const used = sides.filter((one) => !one.element.hidden);
    stop.hidden = false;
    fill(outcome, "Waiting for the answers…");
    const results = await answers(used, given, until);
    if (own !== running) return;
    if (document.activeElement === stop) start.focus();
    stop.hidden = true;
    if (given !== asked) return;
    if (results.includes(null)) return fill(outcome, own.signal.aborted ? "Stopped." : "");
    fill(outcome, results.length > 1 && task.judge(results));
  }

  function edited() {
    draft.prompt = prompt.value;
    if (task === TASKS.generate) Object.assign(draft, { mode: mode.value, tokens: tokens.value });
    forget();
  }

  const form = h(
    "form",
    {
      onsubmit: compare,
      oninput: edited,
      onkeydown: (event) =>
        event.key === "Enter" && (event.ctrlKey || event.metaKey) && form.requestSubmit(),
    },
    prompt,
    h(
      "div.row.inline",
      start,
      stop,
      h("span.grow"),
      !task.plainText && field("Send as", mode),
      task === TASKS.generate && field("Most tokens", tokens),
    ),
  );
  offer(adapter);
  return {
    element: card(
      task.title,
      form,
      h(
        "div.pair",
        sides.map((one) => one.element),
      ),
      outcome,
    ),
    fits: (other) => other.version === adapter.version && other.task === adapter.task,
    offer,
    stop: () => running?.abort(),
  };
}

/** Under a quota of calls at once, the sides take turns, so that neither is refused for the other. */
async function answers(sides, given, signal) {
  const turns = sides.map((one) => one.prepare(given, signal));
  const limited = await call("GET", "v1/deployment", null, { signal }).then(
    (deployment) => deployment.concurrent_requests !== null,
    () => true, // each side will meet the same error, and show it
  );
  if (!limited) return Promise.all(turns.map((ask) => ask()));
  const results = [];
  for (const ask of turns) results.push(await ask());
  return results;
}

function side(place, task, onchange) {
  const [answer, figures, failure] = [h("div.answer", { dir: "auto" }), h("small"), h("div")];
  const model = select([], { "aria-label": `${place} model`, onchange: reset });
  const element = h(
    "div.side",
    { role: "group", "aria-label": `${place} answer` },
    model,
    answer,
    failure,
    figures,
  );
  const clear = () => [answer, figures, failure].forEach((part) => fill(part));
  let run;

  function reset() {
    run?.abort(); // or one model's answer would stand under another's name
    clear();
    onchange();
  }

  function offer(choices, first) {
    const chosen = !element.hidden && choices.find(([value]) => value === model.value)?.[0];
    fill(model, [...select(choices).children]);
    element.hidden = !first;
    model.value = chosen || first;
    if (!chosen && run) reset();
  }

  /** Clears the side, and returns a function that asks. That gives null if it was cut short. */
  function prepare(given, signal) {
    const own = (run = new AbortController());
    const until = AbortSignal.any([signal, own.signal]);
    clear();
    fill(figures, h("span.busy", "Waiting…"));
    return async () => {
      try {
        until.throwIfAborted();
        return await task.ask(model.value, given, { answer, figures }, until);
      } catch (error) {
        if (own === run) fill(figures);
        if (!until.aborted) fill(failure, problem(error));
        return null;
      }
    };
  }

  return { element, offer, prepare };
}
