// From what was dropped or chosen, the few files that make an adapter.

const CONFIG = "adapter_config.json";
const WEIGHTS = ["adapter_model.safetensors", "adapter_model.bin"]; // in order of preference
const VOCABULARIES = ["tokenizer.model", "vocab.json"]; // not read beside a tokenizer.json
const IGNORED = [".git", "__MACOSX"];
const ARCHIVE = /^(.+?)\.(zip|tgz|tar(\.\w+)?)$/i;
const NAMES_SENT = 200;

const leaf = (path) => path.split("/").at(-1);
const folder = (path) => path.slice(0, -leaf(path).length);
const depth = (path) => path.split("/").length;
const nameOnly = (path) => ({ path, file: new Blob() });

export const fromInput = (input) =>
  [...input.files].map((file) => ({ path: file.webkitRelativePath || file.name, file }));

/** Goes no deeper than the first config, so a training run's checkpoints are never read. */
export async function fromDrop(transfer, { adapter_files_in_subfolders: below }) {
  let level = [...transfer.items].map((item) => item.webkitGetAsEntry()).filter(Boolean);
  if (!level.length) return fromInput(transfer);
  const found = [];
  while (level.length && !found.some(({ path }) => leaf(path) === CONFIG)) {
    const next = [];
    for (const entry of level) {
      if (entry.isFile) found.push(await read(entry));
      else if (!IGNORED.includes(entry.name)) next.push(...(await children(entry)));
    }
    level = next;
  }
  for (const entry of level.filter((e) => e.isFile)) {
    const isNeeded = below.some((path) => entry.fullPath.endsWith(`/${path}`));
    found.push(isNeeded ? await read(entry) : nameOnly(entry.fullPath.slice(1)));
  }
  return found;
}

async function read(entry) {
  const file = await new Promise((...callbacks) => entry.file(...callbacks));
  return { path: entry.fullPath.slice(1), file };
}

async function children(directory) {
  const [reader, all] = [directory.createReader(), []];
  while (true) {
    const batch = await new Promise((...callbacks) => reader.readEntries(...callbacks));
    if (!batch.length) return all;
    all.push(...batch);
  }
}

/**
 * Returns the selection once `given` has been dropped on it. Loose files that make no adapter by
 * themselves join it, beside its config, as when the server has asked for one that was missing.
 */
export function joined(held, given, { adapter_files_in_subfolders: below }) {
  const names = given.map(({ path }) => path);
  const whole = names.includes(CONFIG) && names.some((name) => name.startsWith("adapter_model"));
  const archives = [given, held].some((all) => all.length === 1 && ARCHIVE.test(all[0].path));
  const loose = names.length && names.every((name) => depth(name) === 1 || below.includes(name));
  if (!held.length || !loose || whole || archives) return given;
  const anchors = [CONFIG, ...WEIGHTS].map((name) =>
    held.filter(({ path }) => leaf(path) === name),
  );
  const [anchor] = (anchors.find((found) => found.length) ?? held).toSorted(
    (a, b) => depth(a.path) - depth(b.path),
  );
  const added = given.map(({ path, file }) => ({ path: folder(anchor.path) + path, file }));
  return [...held.filter(({ path }) => !added.some((one) => one.path === path)), ...added];
}

/** A name goes without content where the server needs no more to warn, or to say what is wrong. */
export function choose(given, deployment) {
  const { adapter_files: needed, adapter_file_patterns: patterns } = deployment;
  const all = given.filter(({ path }) => !path.split("/").some((part) => IGNORED.includes(part)));
  if (all.length === 1 && depth(all[0].path) === 1) return all; // an archive
  let configs = all.filter(({ path }) => leaf(path) === CONFIG);
  const shallowest = Math.min(...configs.map(({ path }) => depth(path)));
  configs = configs.filter(({ path }) => depth(path) === shallowest);
  if (configs.length === 1) {
    const top = folder(configs[0].path);
    const beside = all.filter(({ path }) => folder(path) === top);
    const present = beside.map(({ path }) => leaf(path));
    const weights = weightsAmong(present, new RegExp(`^(?:${patterns.shard})$`));
    const spare = [...WEIGHTS, ...(present.includes("tokenizer.json") ? VOCABULARIES : [])];
    const wanted = [...weights, ...needed.filter((name) => !spare.includes(name))];
    const paths = [...wanted, ...deployment.adapter_files_in_subfolders].map((path) => top + path);
    const sent = all.filter(({ path }) => paths.includes(path));
    const reported = new RegExp(`^(?:${patterns.reported})$`, "i");
    const isReported = ({ path }) => path.startsWith(top) && reported.test(path.slice(top.length));
    if (weights.length) return withNames(sent, all.filter(isReported));
  }
  return withNames(configs, all);
}

function weightsAmong(names, shard) {
  const whole = WEIGHTS.find((name) => names.includes(name));
  const shards = names.filter((name) => shard.test(name));
  const safe = shards.filter((name) => name.endsWith(".safetensors"));
  return whole ? [whole] : safe.length ? safe : shards;
}

function withNames(sent, others) {
  const named = others.filter((part) => !sent.includes(part)).slice(0, NAMES_SENT);
  return [...sent, ...named.map(({ path }) => nameOnly(path))];
}

export function suggestName(given) {
  const [{ path }] = given;
  const archive = given.length === 1 && path.match(ARCHIVE)?.[1];
  const name = depth(path) > 1 ? path.split("/")[0] : archive || "";
  return name
    .replace(/[^\w.-]+/g, "-")
    .replace(/^[^A-Za-z0-9]+|-+$/g, "")
    .slice(0, 128);
}
