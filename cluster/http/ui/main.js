// Connecting, and signing in.

import { call } from "./api.js";
import { act, button, field, fill, h, problem, toast } from "./dom.js";
import { brand, openFrame } from "./frame.js";
import { actFor, claimAddress, credentials, farewell, remember, signOut } from "./session.js";

const root = document.getElementById("app");

async function connect(news) {
  claimAddress();
  const { key, tenant } = credentials();
  try {
    openFrame(root, await call("GET", "v1/deployment"));
    if (news) toast(news);
  } catch (error) {
    if (error.status === 401) return key || signIn(news); // with a key, it is signing out
    if (error.code === "tenant_not_found")
      return actFor(undefined, "#/tenants", `There is no tenant ${tenant} any more.`);
    const ways = [
      tenant && button("", "Go to the cluster", () => actFor(undefined, "#/cluster")),
      key && button("", "Use another key", () => signOut()),
    ];
    const again = () => connect();
    fill(root, h("main.gate", h("div.card", brand(), problem(error, again), ways)));
  }
}

function signIn(why) {
  const key = h("input", { type: "password", required: true, autocomplete: "current-password" });
  const tenant = h("input", { spellcheck: "false", autocomplete: "off" });
  const errors = h("div", why && problem(new Error(why)));
  const waiting = new AbortController();

  async function submit() {
    const as = { key: key.value.trim(), tenant: tenant.value.trim() || undefined };
    if (!/^[!-~]+$/.test(as.key + (as.tenant ?? "")))
      throw new Error("A key or a tenant has no spaces, and only ASCII characters.");
    const deployment = await call("GET", "v1/deployment", null, { as }).catch((error) => {
      throw error.status === 401 ? new Error("The server does not know this key.") : error;
    });
    waiting.abort();
    remember(as);
    openFrame(root, deployment);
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
    h("p.note", "The key is kept in this tab alone."),
  );
  addEventListener("hashchange", () => claimAddress(), { signal: waiting.signal });
  fill(root, h("main.gate", form));
  key.focus();
}

// A page that the browser kept for its Back button may be that of someone who has signed out.
addEventListener("pageshow", (event) => {
  if (!event.persisted) return;
  document.body.replaceChildren();
  location.reload();
});
connect(farewell());
