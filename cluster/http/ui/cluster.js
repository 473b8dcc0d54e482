// For the operator: the live view of the cluster, as GET /admin/cluster gives it.

import { call } from "./api.js";
import { card, chip, figure, h, notice, row, table } from "./dom.js";
import { clock, count, duration, number, size } from "./format.js";
import { morph, poll } from "./live.js";
import { pipelineCard } from "./pipeline.js";

const POLL_SECONDS = 2;
const TONES = { error: ".bad", warning: ".warn" };

export async function clusterView(app, at, signal) {
  let view = await call("GET", "admin/cluster", null, { signal });
  const page = drawn(view);
  const again = async (options) => {
    view = await call("GET", "admin/cluster", null, options);
    morph(page, drawn(view));
  };
  poll(POLL_SECONDS, signal, again, (error) => morph(page, drawn(view, error)));
  return page;
}

/** With an `error`, the view is the last one that came, and says nothing of the present. */
function drawn(view, error) {
  const warned = view.problems.length > 0;
  const state = error
    ? chip(".bad", "Not known")
    : !view.healthy
      ? chip(".bad", "Needs attention")
      : chip(warned ? ".warn" : ".good", warned ? "Serving, with warnings" : "All is well");
  const problems = error
    ? notice(".bad", `${error.message} What is below is out of date.`)
    : view.problems.map(({ severity, message }) => {
        const [, first, rest] = message.match(/^(.*?\.)( .*)?$/s) ?? [null, message];
        return notice(TONES[severity], h("strong", first), rest);
      });
  return h(
    "div",
    h(
      "div.row.top",
      h("h1", "Cluster"),
      state,
      h("span.grow"),
      h("span.note", `As of ${clock(view.time)}`),
    ),
    h("div.stack", { role: "status", "aria-label": "Problems" }, problems),
    h(
      `div.stack.roomy${error ? ".stale" : ""}`,
      summary(view),
      view.pipelines.map(pipelineCard),
      card("Barred versions", barred(view.barred)),
      card("Recent refusals", refusals(view.refusals)),
    ),
  );
}

function summary({ pipelines, pipelines_minimum: wanted, redis, store }) {
  const sum = (name) => pipelines.reduce((total, one) => total + one[name], 0);
  const ready = pipelines.filter(({ state }) => state === "ready").length;
  const under = (...words) => h("small.under", words);
  const wrong = (text, is = true) => h(is ? "span.wrong" : "span", text);
  return h(
    "section.card",
    { "aria-label": "Summary" },
    h(
      "dl.figures",
      figure("Pipelines ready", wrong(ready, ready < wanted), under(`of ${wanted} wanted`)),
      figure(
        "Tokens a second",
        number(sum("generated_tokens_per_second")),
        under(`generated, and ${number(sum("prompt_tokens_per_second"))} of prompts`),
      ),
      figure(
        "Requests running",
        number(sum("running")),
        under(`and ${number(sum("waiting"))} waiting`),
      ),
      figure(
        "Redis",
        redis.writable ? "Up" : wrong(redis.reachable ? "Read-only" : "Away"),
        under(redis.error ?? `answers in ${duration(redis.seconds)}`),
      ),
      figure(
        "Store",
        store.reachable ? "Up" : wrong("Away"),
        under(
          store.reachable &&
            (store.free_bytes === null
              ? `answers in ${duration(store.seconds)}`
              : `${size(store.free_bytes)} free`),
        ),
        h("small.under.clipped", { title: store.location }, store.location),
      ),
    ),
  );
}

const unknown = () => h("p.note", "This is not known until Redis works again.");

function barred(found) {
  if (!found) return unknown();
  if (!found.count)
    return h(
      "p.note",
      `Today's flags bar no version${found.unplanned ? " that has been checked so far" : ""}.`,
    );
  const rows = found.data.map((one) =>
    row(
      one.tenant,
      `${one.adapter}@${one.version}`,
      h("code", one.code),
      one.has_traffic ? chip(".bad", "Its calls fail") : "None",
    ),
  );
  const left = found.count - rows.length;
  return h(
    "div.stack.stacked",
    table([["Tenant", ".name"], ["Version", ".name"], "Why", "Traffic"], rows),
    left > 0 &&
      h(
        "p.note",
        `And ${left.toLocaleString()} more. `,
        h("code", "lorafleet replan --dry-run"),
        " lists all.",
      ),
  );
}

function refusals(found) {
  if (!found) return unknown();
  const period = `in the last ${found.minutes} minutes`;
  if (!found.count) return h("p.note", `No tenant's request was refused or failed ${period}.`);
  const rows = found.data.map((one) =>
    row(
      clock(one.time),
      one.tenant,
      [h("code", one.code), ` × ${one.count.toLocaleString()}`],
      [h("code.whole", one.route), one.adapter && h("small.under", one.adapter)],
      h("span.note", one.message),
    ),
  );
  return h(
    "div.stack.stacked",
    h("p.note", `${count(found.count, "request")} ${period}, by tenant, route and code.`),
    table(
      ["Latest", ["Tenant", ".name"], "Code", ["Request", ".name"], ["Latest message", ".words"]],
      rows,
    ),
  );
}
