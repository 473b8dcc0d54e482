// Who is signed in. Signing out, or acting for another tenant, loads the page anew, so that no
// prompt, answer, dialog or request of one tenant can outlive it.

const STORED = "lorafleet"; // in this tab alone, until it closes
const FAREWELL = "lorafleet-farewell";
const ending = new AbortController();

export const credentials = () => JSON.parse(sessionStorage.getItem(STORED) ?? "{}");

/** Is aborted when the page is about to be left. */
export const ended = ending.signal;

export function remember(given) {
  const id = crypto.getRandomValues(new Uint32Array(2)).join("-");
  sessionStorage.setItem(STORED, JSON.stringify({ ...given, id }));
}

export const forget = () => sessionStorage.removeItem(STORED);

export function signOut(why) {
  forget();
  restart("#/", why);
}

export function actFor(tenant, address = "#/add", why) {
  sessionStorage.setItem(STORED, JSON.stringify({ ...credentials(), tenant }));
  restart(address, why);
}

/** Returns, once, what the page before had to say as it ended. */
export function farewell() {
  const words = sessionStorage.getItem(FAREWELL);
  sessionStorage.removeItem(FAREWELL);
  return words;
}

function restart(address, why) {
  if (ended.aborted) return;
  if (why) sessionStorage.setItem(FAREWELL, why);
  ending.abort();
  document.body.replaceChildren();
  document.title = "lorafleet";
  history.replaceState(null, "", address);
  location.reload();
}

/**
 * A page cannot delete the tab's history. So each entry is marked with whose it is, and one that
 * Back finds to be somebody else's is replaced before anything is drawn from it.
 */
export function claimAddress(address = location.hash || "#/") {
  const { id, tenant } = credentials();
  const owner = history.state;
  const forOperator = /^#\/(cluster|tenants)\b/.test(address);
  const own = !owner?.id || (owner.id === id && (forOperator || owner.tenant === tenant));
  history.replaceState(id ? { id, tenant } : null, "", own ? address : "#/");
}
