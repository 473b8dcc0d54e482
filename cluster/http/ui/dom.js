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

export function table(headings, rows) {
  const head = h(
    "tr",
    headings.map((heading) => h("th", { scope: "col" }, heading)),
  );
  return h("div.scroll", h("table.list", h("thead", head), h("tbody", rows)));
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
  const place = fill(document.getElementById("toast"), h("p", text));
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => fill(place), 5000);
}

export function confirmed(question, consequence, verb) {
  const dialog = h(
    "dialog",
    { "aria-label": question },
    h("h2", question),
    h("p", consequence),
    h(
      "div.row.end",
      button("", "Cancel", () => dialog.close(), { autofocus: true }),
      button(".danger", verb, () => dialog.close("yes")),
    ),
  );
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) =>
    dialog.addEventListener("close", () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    }),
  );
}

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(bytes, 1)) / 3));
  return `${(bytes / 1000 ** power).toFixed(power ? 1 : 0)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

export const count = (n, noun) => `${n.toLocaleString()} ${noun}${n === 1 ? "" : "s"}`;

export const when = (seconds) =>
  new Date(seconds * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
