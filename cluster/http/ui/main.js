// Signing in, the frame with its list of adapters, and which view the address names.

import { adapterView } from "./adapter.js";
import { addView } from "./add.js";
import { call, credentials, failing, forget, listAdapters, remember } from "./api.js";
import { act, button, field, fill, h, loadInto, problem, toast } from "./dom.js";
import { fromDrop } from "./files.js";
import { usageView } from "./usage.js";

const root = document.getElementById("app");
const LISTED = 200;
const brand = () =>
  h("a.brand", { href: "#/" }, h("img", { src: "ui/icon.svg", alt: "" }), "lorafleet");

async function connect() {
  try {
    await open(await call("GET", "v1/deployment"));
  } catch (error) {
    if (error.status === 401) signIn();
    else
      fill(
        root,
        h(
          "main.gate",
          h(
            "div.card",
            brand(),
            problem(error, connect),
            credentials().key && button("", "Use another key", () => signIn()),
          ),
        ),
      );
  }
}

function signIn(why) {
  forget();
  const key = h("input", { type: "password", required: true, autocomplete: "current-password" });
  const [tenant, errors] = [
    h("input", { spellcheck: "false" }),
    h("div", why && problem(new Error(why))),
  ];
  async function submit() {
    const as = { key: key.value.trim(), tenant: tenant.value.trim() };
    if (!/^[!-~]+$/.test(as.key + as.tenant))
      throw new Error("A key or a tenant has no spaces, and only ASCII characters.");
    const deployment = await call("GET", "v1/deployment", null, { as }).catch((error) => {
      throw error.status === 401 ? new Error("The server does not know this key.") : error;
    });
    remember(as);
    await open(deployment);
  }
  const onsubmit = (event) => {
    event.preventDefault();
    act(form, errors, submit);
  };
  const form = h(
    "form.card",
    { onsubmit },
    brand(),
    h("h1", "Sign in"),
    field("API key", key),
    h("details", h("summary", "Using the admin key?"), field("Tenant to act for", tenant)),
    errors,
    h("button.primary", "Sign in"),
    h("p.note", "The key is kept in this tab until you close it."),
  );
  fill(root, h("main.gate", form));
  key.focus();
}

async function open(deployment) {
  const session = new AbortController();
  const listen = (type, listener) => addEventListener(type, listener, { signal: session.signal });
  const [main, list, listError] = [h("main", { tabindex: -1 }), h("ul.adapters"), h("div")];
  const filter = h("input", {
    type: "search",
    placeholder: "Filter",
    "aria-label": "Filter adapters",
    oninput: drawList,
  });
  const app = {
    deployment,
    manages: deployment.scope === "manage",
    signedIn: Boolean(credentials().key),
    adapters: await listAdapters(),
    async refresh() {
      try {
        app.adapters = await listAdapters();
        fill(listError);
        drawList();
      } catch (error) {
        fill(listError, problem(error, app.refresh));
      }
    },
  };
  let view;

  function leave(why) {
    session.abort();
    view.abort();
    signIn(why);
  }

  function drawList() {
    const focused = list.contains(document.activeElement) && document.activeElement.hash;
    const found = app.adapters.filter(({ name }) =>
      name.toLowerCase().includes(filter.value.trim().toLowerCase()),
    );
    const items = found.slice(0, LISTED).map((adapter) => {
      const { name, traffic } = adapter;
      const link = {
        href: `#/adapters/${name}`,
        title: name,
        "aria-current": name === address().name && "page",
      };
      const serving = Object.keys(traffic)
        .map((number) => `v${number}`)
        .join(" + ");
      const state = failing(adapter).length
        ? h("small.barred", `${serving} · barred`)
        : h("small", serving || "no traffic");
      return h("li", h("a", link, h("span", name), state));
    });
    const none = app.adapters.length ? "No name matches." : "No adapters yet.";
    const note =
      found.length > LISTED
        ? `${found.length - LISTED} more: filter to find them.`
        : !found.length && none;
    fill(list, items, note && h("li.note", note));
    filter.hidden = app.adapters.length < 8 && !filter.value;
    [...list.querySelectorAll("a")].find((link) => link.hash === focused)?.focus();
  }

  async function route() {
    view?.abort();
    const [{ signal }, { page, name, version }] = [(view = new AbortController()), address()];
    const place = h("div");
    fill(main, place);
    drawList();
    document.title = page === "adapters" ? `${name} · lorafleet` : "lorafleet";
    if (page === "adapters")
      await loadInto(place, `Loading ${name}…`, () => adapterView(app, name, version, signal));
    else if (page === "usage") await loadInto(place, "Loading usage…", usageView);
    else fill(place, addView(app, name, signal));
  }

  listen("hashchange", async () => {
    main.focus({ preventScroll: true });
    scrollTo(0, 0);
    await Promise.all([route(), app.refresh()]);
  });
  listen("unauthorized", () => leave("Your key is no longer valid. Sign in again."));
  listen("dragover", (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault(); // or the browser would leave the page to show the file
    root.classList.toggle("dragging", app.manages);
  });
  listen("dragleave", (event) => event.relatedTarget || root.classList.remove("dragging"));
  listen("drop", async (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    root.classList.remove("dragging");
    if (!app.manages) return toast("Adding an adapter takes a manage key.");
    try {
      const detail = await fromDrop(event.dataTransfer);
      if (["adapters", "usage"].includes(address().page)) {
        history.pushState(null, "", `#/add/${address().name}`);
        await route();
      }
      dispatchEvent(new CustomEvent("dropped", { detail }));
    } catch (error) {
      toast(`The files cannot be read. ${error.message}`);
    }
  });

  fill(
    root,
    button(".skip", "Skip to the content", () => main.focus()),
    h(
      "header",
      brand(),
      h("span.model", { title: "The base model" }, deployment.model),
      h("span.grow"),
      app.manages && h("a", { href: "#/usage" }, "Usage"),
      h("a", { href: "docs", target: "_blank" }, "API"),
      h("span.chip", { title: "Your tenant" }, deployment.tenant),
      app.signedIn && button(".small", "Sign out", () => leave()),
    ),
    h(
      "div.frame",
      h(
        "nav",
        { "aria-label": "Adapters" },
        app.manages && h("a.button.primary", { href: "#/add" }, "Add an adapter"),
        filter,
        listError,
        list,
      ),
      main,
    ),
  );
  await route();
}

function address() {
  const [, page, name = "", version] =
    location.hash.match(/^#\/(\w+)(?:\/(.*?)(?:@(\d+))?)?$/) ?? [];
  return { page, name, version };
}

connect();
