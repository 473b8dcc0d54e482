// The REST API. Paths are relative, so the console also works under a proxy's prefix.

const STORED = "lorafleet"; // in this tab alone, until it closes
const NAME = /^[A-Za-z0-9][\w.-]*(\/[A-Za-z0-9][\w.-]*)*$/;
export const NAME_RULE =
  "A name has up to 128 letters, digits, '.', '_', '-' and '/', and each part between slashes starts with a letter or digit.";

export const isName = (text) => text.length <= 128 && NAME.test(text);
export const credentials = () => JSON.parse(sessionStorage.getItem(STORED) ?? "{}");
export const remember = (given) => sessionStorage.setItem(STORED, JSON.stringify(given));
export const forget = () => sessionStorage.removeItem(STORED);

export function adapterPath(name, version) {
  if (!isName(name)) throw new Error(NAME_RULE); // or "a/../b" would reach another adapter
  return `v1/adapters/${name}${version ? `@${version}` : ""}`;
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

const outOfReach = () => new Error("The server is out of reach. Check the connection.");

function failure(status, text) {
  let error;
  try {
    error = JSON.parse(text).error;
  } catch {
    error = null; // a proxy's page
  }
  if (status === 401) dispatchEvent(new Event("unauthorized"));
  const message = error?.message ?? `The server answered with status ${status}.`;
  return Object.assign(new Error(message), { status, code: error?.code, report: error?.report });
}

async function send(method, path, body, { signal, as } = {}) {
  const options = { method, signal, cache: "no-store", headers: headers(as) };
  if (body) {
    options.body = JSON.stringify(body);
    options.headers["Content-Type"] = "application/json";
  }
  const response = await fetch(path, options).catch((error) => {
    throw signal?.aborted ? error : outOfReach();
  });
  if (!response.ok) throw failure(response.status, await response.text());
  return response;
}

export async function call(method, path, body, options) {
  const response = await send(method, path, body, options);
  return response.status === 204 ? null : response.json();
}

export async function listAdapters() {
  const all = [];
  for (let more = true; more;) {
    const query = new URLSearchParams({ limit: 1000, after: all.at(-1)?.name ?? "" });
    const page = await call("GET", `v1/adapters?${query}`);
    all.push(...page.data);
    more = page.has_more && page.data.length;
  }
  return all;
}

/** Yields the events of a streamed completion. */
export async function* stream(path, body, signal) {
  const response = await send("POST", path, { ...body, stream: true }, { signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let waiting = "";
  while (true) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the answer was complete.");
    const events = (waiting + value).split("\n\n");
    waiting = events.pop();
    for (const event of events.filter((line) => line.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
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
