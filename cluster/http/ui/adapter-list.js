// The list of adapters beside the pages that are about them.

import { failing } from "./api.js";
import { button, fill, h, problem } from "./dom.js";
import { keepingFocus } from "./live.js";

const LISTED = 200;
const LONG_START = 16; // names that begin alike for so long would leave no room for their ends

/** `opened()` gives the name that the page is about. */
export function adapterList(app, opened) {
  const [list, failure] = [h("ul.adapters"), h("div")];
  const filter = h("input", {
    type: "search",
    placeholder: "Filter",
    "aria-label": "Filter adapters",
    hidden: true,
    oninput: () => drawRows(),
  });
  let most = LISTED;

  function item(adapter, start) {
    const { name, traffic, versions } = adapter;
    const serving = Object.keys(traffic).map((number) => `v${number}`);
    const unchecked = versions.some((one) => one.version in traffic && !one.planned);
    const mark = failing(adapter).length ? " · barred" : unchecked ? " · not checked" : "";
    const which = serving.length > 2 ? `${serving.length} versions` : serving.join(" + ");
    const state = (which || "no traffic") + mark;
    const link = {
      href: `#/adapters/${name}`,
      title: name,
      "data-key": name,
      "aria-label": `${name} ${state}`,
      "aria-current": name === opened() && "page",
    };
    const shown = h("span", start && "…", name.slice(start.length));
    return h(
      "li",
      h("a", link, shown, h(failing(adapter).length ? "small.barred" : "small", state)),
    );
  }

  function drawRows() {
    const wanted = filter.value.trim().toLowerCase();
    const found = app.adapters.filter(({ name }) => name.toLowerCase().includes(wanted));
    const shown = found.filter(({ name }, i) => i < most || name === opened());
    const groups = Map.groupBy(shown, ({ name }) => name.slice(0, LONG_START));
    const items = [...groups.values()].map((group) => {
      const start = group.length > 1 ? commonStart(group[0].name, group.at(-1).name) : "";
      const rows = group.map((adapter) => item(adapter, start));
      return start ? h("li.group", h("p", { title: start }, `${start}…`), h("ul", rows)) : rows;
    });
    const more = () => {
      most += LISTED;
      drawRows();
    };
    const left = found.length - shown.length;
    const none = app.adapters.length ? "No name matches." : "No adapters yet.";
    const end = left
      ? button(".small", `Show more (${left.toLocaleString()} left)`, more, { "data-key": "more" })
      : !found.length && none;
    keepingFocus(list, () => fill(list, items, end && h("li.note", end)), "li:last-child > a");
    filter.hidden = app.adapters.length < 8 && !filter.value;
  }

  /** With an `error`, the rows that were read before stay, and are marked as old. */
  function draw(error) {
    fill(failure, error && problem(error, app.refresh));
    list.classList.toggle("stale", Boolean(error));
    if (app.adapters) drawRows();
  }

  const element = h(
    "nav.side-list",
    { "aria-label": "Adapters" },
    app.manages &&
      h(
        "div.row",
        h("a.button.primary.grow", { href: "#/add" }, "Add an adapter"),
        h("a.button", { href: "#/mix", title: "Make a weighted sum of adapters" }, "Mix"),
      ),
    filter,
    failure,
    list,
  );
  return { element, draw };
}

/** Returns how two names both begin, up to a separator, or else up to a number. */
function commonStart(first, last) {
  let length = 0;
  while (length < first.length - 1 && first[length] === last[length]) length++;
  const shared = first.slice(0, length);
  const whole = shared.replace(/[A-Za-z0-9]+$/, "");
  return shared.length - whole.length < LONG_START ? whole : shared.replace(/\d{1,6}$/, "");
}
