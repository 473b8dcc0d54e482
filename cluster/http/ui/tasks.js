// How to try an adapter, by its task.
//
// `ask(model, draft, shown, signal)` fills `shown.answer` and `shown.figures`, and returns what
// `judge` compares with the other side's. `example(adapter, deployment)` is a route and a body.

import { call, readAdapter, stream } from "./api.js";
import { fill, h, meter } from "./dom.js";
import { count, percent } from "./format.js";

const MOST_CLASSES = 10;

const generate = {
  title: "Compare",
  verb: "Compare",
  withBase: true,
  placeholder: "Ask something that the adapter was trained for",
  hint: "Both take the likeliest token each time, so chance plays no part.",
  example({ trigger }, { has_chat_template: chat }) {
    if (trigger.length) return ["v1/completions", { prompt: trigger, max_tokens: 64 }];
    if (!chat) return ["v1/completions", { prompt: "Hello", max_tokens: 64 }];
    return [
      "v1/chat/completions",
      { messages: [{ role: "user", content: "Hello!" }], max_tokens: 64 },
    ];
  },

  async ask(model, { prompt, mode, tokens }, { answer, figures }, signal) {
    const chat = mode === "chat";
    const request = {
      model,
      ...(chat ? { messages: [{ role: "user", content: prompt }] } : { prompt }),
      max_tokens: Number(tokens),
      temperature: 0,
      stream_options: { include_usage: true },
    };
    const [thought, said, began] = [h("div.thought"), h("div"), performance.now()];
    let firstToken, finish;
    fill(answer, thought, said);
    const path = chat ? "v1/chat/completions" : "v1/completions";
    for await (const { choices, usage } of stream(path, request, signal)) {
      signal.throwIfAborted();
      firstToken ??= Math.round(performance.now() - began);
      for (const { text, delta, finish_reason } of choices) {
        if (delta?.reasoning_content) thought.append(delta.reasoning_content);
        said.append(text ?? delta?.content ?? "");
        finish ??= finish_reason;
      }
      const length =
        usage &&
        count(usage.completion_tokens, "token") + (finish === "length" ? ", the most allowed" : "");
      fill(figures, [`First token in ${firstToken} ms`, length].filter(Boolean).join(" · "));
    }
    return { text: answer.textContent, said, skipped: thought.textContent.length };
  },

  judge(results) {
    const [left, right] = results.map(({ text }) => [...text]);
    if (results[0].text === results[1].text) return "The two answers are the same.";
    const shared = left.findIndex((character, i) => character !== right[i]);
    const start = left.slice(0, shared < 0 ? left.length : shared).join("");
    for (const { said, skipped } of results) {
      const alike = start.slice(skipped);
      fill(said, h("span.alike", alike), said.textContent.slice(alike.length));
    }
    return shared
      ? "The answers differ. What they begin with alike is grey."
      : "The answers differ from the start.";
  },
};

const classify = {
  title: "Try it",
  verb: "Classify",
  placeholder: "A text to classify or to score",
  hint: "",
  example: () => ["classify", { input: "Hello!" }],

  async ask(model, { prompt, mode }, { answer, figures }, signal) {
    const given =
      mode === "chat" ? { messages: [{ role: "user", content: prompt }] } : { input: prompt };
    const [{ data }, { labels }] = await Promise.all([
      call("POST", "classify", { model, ...given }, { signal }),
      readAdapter(...model.split("@"), { signal }), // each version has labels of its own
    ]);
    const [{ label, probs, logits }] = data;
    if (logits.length === 1) {
      fill(answer, h("p.lead", `Score ${logits[0].toFixed(4)}`));
      fill(figures, "It has one logit, as a reward model does.");
      return { score: logits[0] };
    }
    const regression = probs.every((value, i) => value === logits[i]);
    const ranked = [...probs.keys()].sort((a, b) => probs[b] - probs[a]).slice(0, MOST_CLASSES);
    const bars = ranked.map((i) => [
      h("span", labels?.[i] ?? `Class ${i}`),
      regression ? h("span") : meter(probs[i], 1),
      h("span", regression ? logits[i].toFixed(4) : `${percent(probs[i], 1, 1)}%`),
    ]);
    fill(answer, h("p.lead", label), h("div.bars", bars));
    fill(
      figures,
      probs.length > MOST_CLASSES && `The first ${MOST_CLASSES} of ${probs.length} labels`,
    );
    return { label };
  },

  judge([left, right]) {
    if ("score" in left && "score" in right)
      return `The right one's score differs by ${(right.score - left.score).toFixed(4)}.`;
    return left.label === right.label ? "The two labels are the same." : "The labels differ.";
  },
};

const embed = {
  title: "Try it",
  verb: "Embed",
  withBase: true,
  plainText: true,
  placeholder: "A query on the first line, and a text to hold against it on each further one",
  hint: "Each line is embedded, and shown with its cosine similarity to the first.",
  example: () => ["v1/embeddings", { input: "Hello!" }],

  async ask(model, { prompt }, { answer, figures }, signal) {
    const input = prompt.split("\n").filter((line) => line.trim());
    const { data } = await call("POST", "v1/embeddings", { model, input }, { signal });
    const [first, ...others] = data.map(({ embedding }) => embedding);
    const bars = others.map((other, i) => {
      const similarity = cosine(first, other);
      return [
        h("span", input[i + 1]),
        meter(Math.max(similarity, 0), 1),
        h("span", similarity.toFixed(3)),
      ];
    });
    const start = first.slice(0, 4).map((value) => value.toFixed(4));
    fill(answer, h("code", `[${start.join(", ")}, …]`), bars.length > 0 && h("div.bars", bars));
    fill(figures, count(first.length, "dimension"));
    return first;
  },

  judge: ([left, right]) =>
    left.length === right.length
      ? `The first line's two embeddings have a cosine similarity of ${cosine(left, right).toFixed(3)}.`
      : "The embeddings differ in length.",
};

function cosine(a, b) {
  const dot = (x, y) => x.reduce((sum, value, i) => sum + value * y[i], 0);
  return dot(a, b) / (Math.sqrt(dot(a, a) * dot(b, b)) || 1);
}

export const TASKS = { generate, classify, embed };
