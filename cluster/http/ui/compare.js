// One prompt, and two answers side by side.

import { stream } from "./api.js";
import { button, card, count, field, fill, h, problem, select } from "./dom.js";

const draft = { prompt: "", mode: "chat", tokens: 128 }; // it follows from one adapter to the next

export function compareCard(app, adapter, signal) {
  const base = app.deployment.model;
  const versions = adapter.versions.map(({ version }) => `${adapter.name}@${version}`).reverse();
  const choices = [[base, "Base model"], ...versions.map((reference) => [reference, reference])];
  const sides = [
    side("Left", choices, base),
    side("Right", choices, `${adapter.name}@${adapter.version}`),
  ];
  const prompt = h(
    "textarea",
    {
      rows: 2,
      required: true,
      "aria-label": "Prompt",
      placeholder: "Ask something that the adapter was trained for",
    },
    draft.prompt,
  );
  const mode = select([
    ["chat", "A chat message"],
    ["text", "Text to continue"],
  ]);
  const tokens = h("input.number", { type: "number", min: 1, required: true, value: draft.tokens });
  const outcome = h(
    "p.note",
    { role: "status" },
    "Both take the likeliest token each time, so chance plays no part.",
  );
  const stop = button("", "Stop", () => running.abort(), { hidden: true });
  const start = h("button.primary", { title: "Ctrl+Enter" }, "Compare");
  let running;
  mode.value = draft.mode;

  async function compare(event) {
    event.preventDefault();
    running?.abort();
    const own = (running = new AbortController());
    const chat = draft.mode === "chat";
    const request = {
      ...(chat
        ? { messages: [{ role: "user", content: draft.prompt }] }
        : { prompt: draft.prompt }),
      max_tokens: Number(draft.tokens),
      temperature: 0,
      stream_options: { include_usage: true },
    };
    stop.hidden = false;
    fill(outcome, "Generating…");
    const until = AbortSignal.any([own.signal, signal]);
    const texts = await Promise.all(sides.map((one) => one.ask(chat, request, until)));
    if (own !== running) return;
    if (document.activeElement === stop) start.focus();
    stop.hidden = true;
    if (texts.includes(null)) return fill(outcome, own.signal.aborted ? "Stopped." : "");
    if (texts[0] === texts[1]) return fill(outcome, "The two answers are the same.");
    const [left, right] = texts.map((text) => [...text]);
    const shared = left.findIndex((character, i) => character !== right[i]);
    for (const one of sides) one.dim(left.slice(0, shared < 0 ? left.length : shared).join(""));
    fill(
      outcome,
      shared
        ? "The answers differ. What they begin with alike is grey."
        : "The answers differ from the start.",
    );
  }

  const form = h(
    "form",
    {
      onsubmit: compare,
      oninput: () =>
        Object.assign(draft, { prompt: prompt.value, mode: mode.value, tokens: tokens.value }),
      onkeydown: (event) =>
        event.key === "Enter" && (event.ctrlKey || event.metaKey) && form.requestSubmit(),
    },
    prompt,
    h(
      "div.row.inline",
      start,
      stop,
      h("span.grow"),
      field("Send as", mode),
      field("Most tokens", tokens),
    ),
  );
  return card(
    "Compare",
    form,
    h(
      "div.pair",
      sides.map((one) => one.element),
    ),
    outcome,
  );
}

function side(place, choices, first) {
  const [thought, answer, figures] = [
    h("div.thought"),
    h("div.answer", { dir: "auto" }),
    h("small"),
  ];
  const [failure, model] = [h("div"), select(choices, { "aria-label": `${place} model` })];
  const clear = () => [thought, answer, figures, failure].forEach((part) => fill(part));
  let run;
  model.value = first;
  model.addEventListener("change", () => {
    run?.abort(); // or one model's answer would stand under another's name
    clear();
  });

  /** Returns the whole text, or null if it was cut short. */
  async function ask(chat, request, signal) {
    const [own, began] = [(run = new AbortController()), performance.now()];
    const until = AbortSignal.any([signal, own.signal]);
    let firstToken, finish;
    clear();
    fill(figures, h("span.busy", "Waiting for the first token…"));
    try {
      const path = chat ? "v1/chat/completions" : "v1/completions";
      for await (const { choices, usage } of stream(
        path,
        { ...request, model: model.value },
        until,
      )) {
        if (until.aborted) return null;
        firstToken ??= Math.round(performance.now() - began);
        for (const { text, delta, finish_reason } of choices) {
          thought.append(delta?.reasoning_content ?? "");
          answer.append(text ?? delta?.content ?? "");
          finish ??= finish_reason;
        }
        const length =
          usage &&
          count(usage.completion_tokens, "token") +
            (finish === "length" ? ", the most allowed" : "");
        fill(figures, [`First token in ${firstToken} ms`, length].filter(Boolean).join(" · "));
      }
      return thought.textContent + answer.textContent;
    } catch (error) {
      if (own === run) fill(figures);
      if (!until.aborted) fill(failure, problem(error));
      return null;
    }
  }

  function dim(shared) {
    const text = answer.textContent;
    const alike = shared.slice(thought.textContent.length);
    fill(answer, h("span.alike", alike), text.slice(alike.length));
  }

  const element = h(
    "div.side",
    { role: "group", "aria-label": `${place} answer` },
    model,
    thought,
    answer,
    failure,
    figures,
  );
  return { element, ask, dim };
}
