// The REST API. Paths are relative, so the console also works under a proxy's prefix.

import { credentials, ended, signOut } from "./session.js";

const NAME = /^[A-Za-z0-9][\w.-]*(\/[A-Za-z0-9][\w.-]*)*$/;
export const NAME_RULE =
  "A name has up to 128 letters, digits, '.', '_', '-' and '/', and each part between slashes starts with a letter or digit.";

export const isName = (text) => text.length <= 128 && NAME.test(text);

export function adapterPath(name, version) {
  if (!isName(name)) throw new Error(NAME_RULE); // or "a/../b" would reach another adapter
  return `v1/adapters/${name}${version ? `@${version}` : ""}`;
}

export function tenantPath(name) {
  if (!isName(name) || name.includes("/")) throw new Error("No tenant can have that name.");
  return `admin/tenants/${name}`;
}

/** The numbers of an adapter's versions that have traffic, but that the server's flags bar. */
export const failing = ({ versions, traffic }) =>
  versions.filter((one) => one.refused && one.version in traffic).map((one) => one.version);

function headers({ key, tenant } = credentials()) {
  return {
    ...(key && { Authorization: `Bearer ${key}` }),
    ...(tenant && { "X-Lorafleet-Tenant": tenant }),
  };
}

// Advice that the API gives to programs, and what a person does here instead.
const ADVICE = [
  [/PATCH this version with \{.*?\}/, "accept partial coverage on its page"],
  [/ GET \/v1\/models lists all\./, ""],
];

export const forPeople = (message) => ADVICE.reduce((text, one) => text.replace(...one), message);

/** Awaits a step of a request, and says in our own words why the connection failed. */
function connected(step, signal, words = "The server is out of reach. Check the connection.") {
  return step.catch((error) => {
    throw signal?.aborted && signal.reason.name !== "TimeoutError" ? error : new Error(words);
  });
}

function failure(status, text) {
  let error;
  try {
    error = JSON.parse(text).error;
  } catch {
    error = null; // a proxy's page
  }
  if (status === 401 && credentials().key) signOut("Your key is no longer valid. Sign in again.");
  const message = forPeople(error?.message ?? `The server answered with status ${status}.`);
  return Object.assign(new Error(message), { status, code: error?.code, report: error?.report });
}

/** `as` gives other credentials than those of the session. */
async function send(method, path, body, { signal, as } = {}) {
  ended.throwIfAborted();
  const options = { method, signal, cache: "no-store", headers: headers(as) };
  if (body) {
    options.body = JSON.stringify(body);
    options.headers["Content-Type"] = "application/json";
  }
  const response = await connected(fetch(path, options), signal);
  if (!response.ok) throw failure(response.status, await connected(response.text(), signal));
  return response;
}

export async function call(method, path, body, options = {}) {
  const response = await send(method, path, body, options);
  return response.status === 204 ? null : connected(response.json(), options.signal);
}

/** Registers what a JSON body describes, and answers as `upload` does. */
export async function putJson(path, body) {
  const response = await send("PUT", path, body);
  return { created: response.status === 201, report: await connected(response.json()) };
}

export async function listAll(path, options) {
  const all = [];
  for (let more = true; more;) {
    const query = new URLSearchParams({ limit: 1000, after: all.at(-1)?.name ?? "" });
    const page = await call("GET", `${path}?${query}`, null, options);
    all.push(...page.data);
    more = page.has_more && page.data.length;
  }
  return all;
}

export const listAdapters = (options) => listAll("v1/adapters", options);

/** Returns an adapter with a version's report, or with the `failure` that kept that from us. */
export function readAdapter(name, version, options) {
  return call("GET", adapterPath(name, version), null, options).catch(async (error) => {
    // A damaged version has no report, and that is just when one wants to roll back.
    if (![500, 503].includes(error.status)) throw error;
    const listed = (await listAdapters(options)).find((entry) => entry.name === name);
    if (!listed) throw error;
    return { ...listed, version: Number(version ?? listed.version), failure: error };
  });
}

export async function download(path) {
  const response = await send("GET", path);
  const name = response.headers.get("Content-Disposition").match(/filename="(.*)"/)[1];
  return new File([await connected(response.blob(), null, "The download broke off.")], name);
}

/** Yields the events of a streamed completion. It ends once the server has let go of the call. */
export async function* stream(path, body, signal) {
  const response = await send("POST", path, { ...body, stream: true }, { signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const brokeOff = "The connection closed before the answer was complete.";
  let [waiting, whole] = ["", false];
  while (true) {
    const { value, done } = await connected(reader.read(), signal, brokeOff);
    if (done && whole) return;
    if (done) throw new Error(brokeOff);
    const events = (waiting + value).split("\n\n");
    waiting = events.pop();
    for (const event of events.filter((line) => line.startsWith("data: "))) {
      if ((whole = event === "data: [DONE]")) break;
      const parsed = JSON.parse(event.slice(6));
      if (parsed.error) throw new Error(parsed.error.message);
      yield parsed;
    }
  }
}

/** Through XMLHttpRequest, since fetch does not tell how far an upload is. */
export function upload(name, parts, query, onProgress, signal) {
  const [request, form] = [new XMLHttpRequest(), new FormData()];
  for (const { path, file } of parts) form.append("files", file, path);
  request.open("PUT", `${adapterPath(name)}?${new URLSearchParams(query)}`);
  for (const header of Object.entries(headers())) request.setRequestHeader(...header);
  request.upload.onprogress = (event) => onProgress(event.loaded, event.total);
  signal.addEventListener("abort", () => request.abort());
  request.send(form);
  return new Promise((resolve, reject) => {
    request.onerror = () =>
      reject(new Error("The upload broke off: the server is out of reach, or a file has changed."));
    request.onabort = () => reject(signal.reason);
    request.onload = () => resolve();
  }).then(() => {
    if (request.status >= 300) throw failure(request.status, request.responseText);
    return { created: request.status === 201, report: JSON.parse(request.responseText) };
  });
}
