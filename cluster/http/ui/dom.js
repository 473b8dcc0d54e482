// Builds the page. A string is always a text node: nothing here parses markup.

/** `tag` may carry classes, as in "p.note". A key "onclick" is a listener, any other an attribute. */
export function h(tag, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = document.createElement(name);
  element.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else if (value !== false && value != null)
      element.setAttribute(key, value === true ? "" : value);
  }
  return fill(element, children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

export const button = (kind, label, onclick, attributes = {}) =>
  h(`button${kind}`, { type: "button", onclick, ...attributes }, label);

export const field = (label, control) => h("label.field", h("span", label), control);

export const select = (choices, attributes = {}) =>
  h(
    "select",
    attributes,
    choices.map(([value, label]) => h("option", { value }, label)),
  );

export const card = (title, ...children) =>
  h("section.card", { "aria-label": title }, h("h2", title), children);

export const busy = (doing) => h("p.busy", { role: "status" }, doing);

/** A heading may be `[text, ".number"]`, which gives its column that class. */
export function table(headings, rows) {
  const columns = headings.map((heading) => [heading].flat());
  const head = h(
    "tr",
    columns.map(([text]) => h("th", { scope: "col" }, text)),
  );
  for (const row of [head, ...rows])
    columns.forEach(
      ([, kind], i) => kind && row.children[i]?.classList.add(...kind.split(".").slice(1)),
    );
  return h("div.scroll", h("table.list", h("thead", head), h("tbody", rows)));
}

/** A row of a table. Its first cell names it. */
export const row = (name, ...cells) =>
  h(
    "tr",
    h("th", { scope: "row" }, name),
    cells.map((cell) => h("td", cell)),
  );

export const chip = (tone, text, title) => h(`span.chip${tone}`, { title }, text);

export const notice = (tone, ...words) => h(`div.notice${tone}`, h("p", words));

/** One of the figures in a `dl.figures`. */
export const figure = (label, value, ...more) =>
  h("div", h("dt", label), h("dd", h("b", value), more));

export function meter(part, whole, tone = "") {
  const bar = h("i");
  bar.style.width = `${Math.min(100, (100 * part) / (whole || 1))}%`;
  return h(`span.meter${tone}`, bar);
}

/** A form whose `work` runs on submit, one at a time, with its error shown at the end. */
export function actionForm(tag, work, ...children) {
  const errors = h("div");
  const onsubmit = (event) => {
    event.preventDefault();
    act(form, errors, work);
  };
  const form = h(`form${tag}`, { onsubmit }, children, errors);
  return Object.assign(form, { run: (other) => act(form, errors, other) });
}

export function problem(error, retry) {
  const again = retry && button("", "Try again", retry);
  return h("div.notice.bad", { role: "alert" }, h("p", error.message), again);
}

/** Shows a wait in `place`, then what `load` returns, or its error with a way to try again. */
export async function loadInto(place, doing, load) {
  fill(place, busy(doing));
  try {
    fill(place, await load());
  } catch (error) {
    fill(
      place,
      problem(error, () => loadInto(place, doing, load)),
    );
  }
}

/** Runs one thing at a time in `region`, and puts an error in `place`. Focus stays where it is. */
export async function act(region, place, work) {
  if (region.ariaBusy) return;
  region.ariaBusy = "true";
  fill(place);
  try {
    await work();
  } catch (error) {
    fill(place, problem(error));
  } finally {
    region.ariaBusy = null;
  }
}

let toastTimer;
export function toast(text) {
  const place = document.getElementById("toast");
  if (!place) return; // the page is being left
  fill(place, h("p", text));
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => fill(place), 4000 + 50 * text.length);
}

/** Shows a dialog until it is closed or the address changes, and returns what it was closed with. */
export function modal(title, content) {
  const dialog = h("dialog", { "aria-label": title }, h("h2", title));
  const closed = new AbortController();
  return new Promise((resolve) => {
    // The browser's "close" event waits for a frame, and a secret must not stay in the page so long.
    function close(answer = "") {
      closed.abort();
      dialog.close(); // which gives the focus back
      dialog.remove();
      resolve(answer);
    }

    dialog.append(h("div", content(close)));
    dialog.oncancel = dialog.onclose = () => close();
    addEventListener("hashchange", () => close(), { signal: closed.signal });
    document.body.append(dialog);
    dialog.showModal();
  });
}

/** Asks before an action. `consequences` are sentences, and `kind` is its button's class. */
export async function confirmed(question, consequences, verb, kind = ".danger") {
  const answer = await modal(question, (close) => [
    [consequences].flat().map((sentence) => sentence && h("p", sentence)),
    h(
      "div.row.end",
      button("", "Cancel", () => close(), { autofocus: true }),
      button(kind, verb, () => close("yes")),
    ),
  ]);
  return answer === "yes";
}
