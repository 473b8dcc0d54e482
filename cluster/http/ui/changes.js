// Says what a change will do to an adapter's traffic and versions, and afterwards what it did.

import { failing, readAdapter } from "./api.js";
import { confirmed } from "./dom.js";
import { count, split, versions } from "./format.js";

const numbers = (adapter) => adapter.versions.map(({ version }) => version);

/** Tells two states of an adapter apart, if a change could do other things to them. */
const state = (adapter) =>
  JSON.stringify(adapter && [adapter.traffic, adapter.keep_versions, numbers(adapter)]);

/** Returns the versions that the server prunes: all but the newest few, and those with traffic. */
function pruned(adapter, { traffic = adapter.traffic, keep = adapter.keep_versions, adds }) {
  const all = [...numbers(adapter), ...(adds ? [Infinity] : [])];
  return keep ? all.slice(0, -keep).filter((number) => !(number in traffic)) : [];
}

/** Returns a sentence on what `change` deletes, if anything. Of an upload we know only the worst. */
export function deletions(adapter, change) {
  const doomed = pruned(adapter, change);
  if (!doomed.length) return null;
  const kept = count(change.keep ?? adapter.keep_versions, "version");
  const deletes = change.adds ? "can delete" : "deletes";
  const them = doomed.length > 1 ? "them" : "it";
  return `With a limit of ${kept}, this ${deletes} ${versions(doomed)}. You cannot roll back to ${them} afterwards.`;
}

async function current(name) {
  return readAdapter(name).catch((error) => {
    if (error.status !== 404) throw error;
    return null;
  });
}

/**
 * Reads the adapter as it is now, and asks before a change that deletes a version, or of which the
 * page has not told. Returns `{before}` if the change is to be made, and null if not.
 *
 * `change` has the new `traffic`, the new `keep`, or that it `adds` a version. `moves` says where
 * the calls will go. `shown` is the adapter as the page has it, if the page has said that already.
 */
export async function agreedTo(name, change, { question, verb, moves, shown }) {
  let adapter = await current(name);
  while (adapter) {
    const loss = deletions(adapter, change);
    const stale = shown && state(shown) !== state(adapter);
    const hasTraffic = Object.keys(adapter.traffic).length > 0;
    if (!loss && !(moves && (shown ? stale : hasTraffic || !change.adds))) break;
    const sentences = [
      stale && `${name} has changed since this page read it.`,
      moves && `Its calls now go to ${split(adapter.traffic)}. ${moves}`,
      loss,
    ];
    if (!(await confirmed(question, sentences, verb, loss ? ".danger" : ".primary"))) return null;
    [shown, adapter] = [adapter, await current(name)];
    if (state(shown) === state(adapter)) break;
  }
  return { before: adapter };
}

/** Says where the calls go and which versions are gone, from two states that the server gave. */
export function whatHappened(before, after) {
  const moved = split(before?.traffic ?? {}) !== split(after.traffic);
  const gone = before ? numbers(before).filter((number) => !numbers(after).includes(number)) : [];
  const barred = failing(after);
  return [
    Object.keys(after.traffic).length
      ? `Calls to ${after.name} ${moved ? "now" : "still"} go to ${split(after.traffic)}.`
      : `${after.name} has no traffic.`,
    barred.length && `The server's flags bar ${versions(barred)}, so those calls fail.`,
    gone.length && `Deleted ${versions(gone)}.`,
  ]
    .filter(Boolean)
    .join(" ");
}
