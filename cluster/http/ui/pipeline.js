// One pipeline in the view of the cluster: its stages, its load, its cache and its pool.

import { chip, figure, h, meter } from "./dom.js";
import { count, number, percent, size } from "./format.js";

const STATES = {
  ready: [".good", "Ready"],
  draining: ["", "Draining"],
  stalled: [".bad", "Stuck in a step"],
  silent: [".bad", "Not reporting"],
};
const EMPTY_SHOWN = 8;

export function pipelineCard(pipeline) {
  const { id, cache, running, lanes, waiting } = pipeline;
  const of = (words) => h("small", ` ${words}`);
  return h(
    "section.card",
    { "aria-label": `Pipeline ${id}` },
    h("div.row", h("h2", "Pipeline ", h("code", id)), chip(...STATES[pipeline.state])),
    h("ol.stages", { "aria-label": "Stages" }, pipeline.stages.map(stage)),
    h(
      "dl.figures.lesser",
      figure("Running", number(running), of(`of ${number(lanes)}`), meter(running, lanes)),
      figure("Waiting", number(waiting)),
      figure("Tokens a second", number(pipeline.generated_tokens_per_second), of("generated")),
      figure(
        "KV cache held",
        `${percent(cache.pages_held, cache.pages, 0)}%`,
        of(`of ${count(cache.pages, "page")}`),
        meter(cache.pages_held, cache.pages),
      ),
      figure(
        "Prefix cache hits",
        `${percent(cache.cached_tokens, cache.prompt_tokens, 0)}%`,
        of("of prompt tokens"),
      ),
    ),
    pool(pipeline.pool),
  );
}

function stage(one) {
  const loads = one.loads_from_host + one.loads_from_store;
  const shards = Array.from({ length: one.shards }, (_, i) => h("span.shard", `Shard ${i}`));
  return h(
    "li",
    h("p", h("strong", `Stage ${one.stage}`), ` · layers ${one.first_layer}–${one.last_layer}`),
    one.shards > 1 && h("div.row", shards),
    h(
      "small",
      `${count(loads, "adapter load")}, ${number(one.loads_from_store)} from the store`,
      one.failed_loads > 0 && h("span.wrong", `, and ${number(one.failed_loads)} failed`),
    ),
  );
}

function pool({ slots, adapters, ...figures }) {
  const empty = slots - adapters.length;
  const facts = [
    `${adapters.length} of ${count(slots, "slot")} filled`,
    `${figures.slots_in_use} in use`,
    `${size(figures.bytes_filled)} of ${size(figures.bytes)}`,
    count(figures.evictions, "eviction"),
    `${number(figures.in_host_cache)} in host memory`,
  ];
  return h(
    "div.stack",
    h("p", h("strong", "Adapter pool"), h("span.note", ` · ${facts.join(" · ")}`)),
    h(
      "ul.pool",
      { "aria-label": "Adapter pool" },
      adapters.map(slot),
      empty > EMPTY_SHOWN
        ? h("li.empty", `${size(figures.bytes - figures.bytes_filled)} free`)
        : Array.from({ length: empty }, () => h("li.empty", "empty")),
    ),
  );
}

function slot({ tenant, names, digest, pinned, modules }) {
  const unnamed = `${digest.slice(7, 15)}${names ? " (deleted)" : ""}`;
  const title = `Modules by stage: ${modules.join(", ")}`;
  return h(
    "li",
    { title },
    h("span", names?.join(", ") || unnamed),
    h("small", tenant, pinned && " · pinned"),
  );
}
