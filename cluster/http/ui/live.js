// Keeps a page current without taking the keyboard's place, or a selection, from its reader.

const PATIENCE_SECONDS = 15;

/**
 * Runs `work(options)` every few seconds while the tab is seen, and `failed(error)` if it throws.
 * `options` are for its calls: they give up on a server that hangs, so old news is never left
 * standing as new.
 */
export async function poll(seconds, signal, work, failed) {
  while (true) {
    await new Promise((resolve) => setTimeout(resolve, 1000 * seconds));
    if (document.hidden)
      await new Promise((resolve) =>
        document.addEventListener("visibilitychange", resolve, { once: true, signal }),
      );
    if (signal.aborted) return;
    const until = AbortSignal.any([signal, AbortSignal.timeout(1000 * PATIENCE_SECONDS)]);
    await work({ signal: until }).catch((error) => signal.aborted || failed(error));
  }
}

/** Makes `old` look as `fresh` does, and keeps the nodes that it can. They must have no listeners. */
export function morph(old, fresh) {
  if (old.nodeName !== fresh.nodeName) return old.replaceWith(fresh);
  if (old.nodeType === Node.TEXT_NODE) return old.data === fresh.data || (old.data = fresh.data);
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else if (name === "style")
      old.style.cssText = value; // the policy forbids the attribute
    else old.setAttribute(name, value);
  }
  const [had, has] = [[...old.childNodes], [...fresh.childNodes]];
  has.forEach((child, i) => (had[i] ? morph(had[i], child) : old.append(child)));
  had.slice(has.length).forEach((child) => child.remove());
}

/** Runs `redraw`, and gives the focus to the control of the same name, or else to `fallback`. */
export function keepingFocus(region, redraw, fallback) {
  const nameOf = (control) => control.dataset.key ?? control.ariaLabel ?? control.textContent;
  const had = region.contains(document.activeElement) && document.activeElement;
  redraw();
  if (!had || had.isConnected) return;
  const same = [...region.querySelectorAll(had.tagName)].find((one) => nameOf(one) === nameOf(had));
  (same ?? region.querySelector(fallback))?.focus({ preventScroll: true });
}
