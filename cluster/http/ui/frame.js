// The frame around every page, and which page the address names.

import { adapterView } from "./adapter.js";
import { adapterList } from "./adapter-list.js";
import { addView } from "./add.js";
import { call, listAdapters } from "./api.js";
import { auditView } from "./audit.js";
import { clusterView } from "./cluster.js";
import { button, fill, h, loadInto, notice, toast } from "./dom.js";
import { fromDrop } from "./files.js";
import { mixView } from "./mix.js";
import { claimAddress, credentials, ended, signOut } from "./session.js";
import { tenantView } from "./tenant.js";
import { switchTenant, tenantsView } from "./tenants.js";
import { usageView } from "./usage.js";

// Each page has its `view(app, address, signal)`. It `needs` one of the app's rights, and stands
// `under` another page's link if it has none of its own.
const PAGES = {
  cluster: { link: "Cluster", needs: "operates", view: clusterView },
  tenants: {
    link: "Tenants",
    needs: "administers",
    view: (app, at, signal) => (at.name ? tenantView : tenantsView)(app, at, signal),
  },
  add: { link: "Adapters", view: addView },
  adapters: { under: "add", view: adapterView },
  mix: { under: "add", needs: "manages", view: mixView },
  usage: { link: "Usage", needs: "manages", view: usageView },
  audit: { link: "Audit", needs: "manages", view: auditView },
};
const KEYS = { operates: "the admin key", administers: "the admin key", manages: "a manage key" };

export const brand = () =>
  h("a.brand", { href: "#/" }, h("img", { src: "ui/icon.svg", alt: "" }), "lorafleet");

export function openFrame(root, deployment) {
  const listen = (type, listener) => addEventListener(type, listener, { signal: ended });
  const main = h("main", { tabindex: -1 });
  const app = {
    deployment,
    manages: deployment.scope === "manage",
    operates: deployment.role !== "tenant",
    administers: deployment.role === "admin",
    adapters: null, // until they have been listed
    draft: { prompt: "", mode: deployment.has_chat_template ? "chat" : "text", tokens: 128 },
    /** Reads the deployment and the list again. The list shows a failure itself. */
    async refresh() {
      try {
        [app.deployment, app.adapters] = await Promise.all([
          call("GET", "v1/deployment"),
          listAdapters(),
        ]);
        list.draw();
      } catch (error) {
        list.draw(error);
      }
    },
  };
  const list = adapterList(app, () => address().name);
  const links = Object.entries(PAGES)
    .filter(([, { link, needs }]) => link && (!needs || app[needs]))
    .map(([page, { link }]) => h("a", { href: `#/${page}` }, link));
  let leaving, drawn;

  function address() {
    const home = app.administers && !credentials().tenant ? "cluster" : "add";
    const [, page, name = "", version] =
      location.hash.match(/^#\/?([^/]*)(?:\/(.*?)(?:@(\d+))?)?$/) ?? [];
    return { page: page === "adapters" && !name ? "add" : page || home, name, version };
  }

  function route() {
    claimAddress();
    leaving?.abort();
    leaving = new AbortController();
    const [signal, at, place] = [AbortSignal.any([leaving.signal, ended]), address(), h("div")];
    const page = Object.hasOwn(PAGES, at.page) ? PAGES[at.page] : {};
    const section = page.under ?? at.page;
    for (const link of links) link.ariaCurrent = link.hash === `#/${section}` ? "true" : null;
    list.element.hidden = section !== "add";
    list.element.classList.toggle("beside", Boolean(page.under || at.name));
    document.title = [at.name || page.link, "lorafleet"].filter(Boolean).join(" · ");
    fill(main, place);
    if (!page.view) return fill(place, h("div", h("h1", "There is no such page")));
    if (page.needs && !app[page.needs])
      return fill(place, h("div", notice("", `This page takes ${KEYS[page.needs]}.`)));
    drawn = loadInto(place, "Loading…", async () => {
      if (section === "add") await app.refresh();
      return page.view(app, at, signal);
    });
  }

  listen("hashchange", () => {
    main.focus({ preventScroll: true });
    scrollTo(0, 0);
    route();
  });
  listen("click", (event) => {
    const plain = !(event.ctrlKey || event.metaKey || event.shiftKey);
    if (!plain || event.target.closest("a[href^='#']")?.hash !== location.hash) return;
    event.preventDefault(); // or the browser would drop the entry's mark of whose it is
    route();
  });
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
      const [detail, { page, name }] = [await fromDrop(event.dataTransfer, deployment), address()];
      if (page !== "add") {
        history.pushState(null, "", `#/add/${page === "adapters" ? name : ""}`);
        route();
      }
      await drawn;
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
      h(
        "nav.pages",
        { "aria-label": "Pages" },
        links,
        h("a", { href: "docs", target: "_blank" }, "API"),
      ),
      h("span.model", { title: "The base model" }, deployment.model),
      h(
        "div.who",
        app.administers
          ? button(".small.acting", `Acting for ${deployment.tenant}`, () => switchTenant(app))
          : h("span.chip", { title: "Your tenant" }, deployment.tenant),
        credentials().key && button(".small", "Sign out", () => signOut()),
      ),
    ),
    h("div.frame", list.element, main),
  );
  route();
}
