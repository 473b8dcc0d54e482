// An adapter's versions, and the traffic between them.

import { adapterPath, call, failing } from "./api.js";
import { act, button, card, confirmed, fill, h, size, table, toast, when } from "./dom.js";

/** `changed(version)` is told which version to show next. */
export function versionsCard(app, adapter, changed) {
  const [{ name }, traffic] = [adapter, percentages(adapter.traffic)];
  const [errors, footer, inputs] = [h("div"), h("div.row.end"), new Map()];

  const moveTraffic = (...request) =>
    act(form, errors, async () => {
      const body = await call(...request);
      const barred = failing(body).map(String);
      const split = Object.entries(percentages(body.traffic)).map(
        ([n, share]) => `version ${n} (${share}%${barred.includes(n) ? ", barred" : ""})`,
      );
      toast(`${name} ${barred.length ? "sends its calls to" : "now serves"} ${split.join(" and ")}.`);
      await changed(body.version);
    });
  const setTraffic = (shares) => moveTraffic("PATCH", adapterPath(name), { traffic: shares });
  // It names the version, so that a page that is out of date does what its button says.
  const rollBack = (number) => moveTraffic("POST", `${adapterPath(name, number)}:rollback`);

  async function remove(number) {
    if (
      !(await confirmed(
        `Delete ${name}@${number}?`,
        "Its files are removed, and its number is never used again.",
        "Delete",
      ))
    )
      return;
    act(form, errors, async () => {
      await call("DELETE", adapterPath(name, number));
      toast(`Deleted ${name}@${number}.`);
      await changed(number === adapter.version ? null : adapter.version);
    });
  }

  const wanted = () =>
    Object.fromEntries(
      [...inputs]
        .map(([number, input]) => [number, Number(input.value)])
        .filter(([, share]) => share),
    );

  function review() {
    const total = Object.values(wanted()).reduce((sum, share) => sum + share, 0);
    const edited = JSON.stringify(wanted()) !== JSON.stringify(traffic);
    const discard = () => {
      form.reset();
      review();
    };
    fill(
      footer,
      edited && [
        total !== 100 &&
          h("span.note", { role: "status" }, `The shares add up to ${total}%, and must make 100%.`),
        button("", "Discard", discard),
        h("button.primary", { disabled: total !== 100 }, "Apply traffic"),
      ],
    );
  }

  function row({ version: number, created, bytes, digest, refused }) {
    const share = traffic[number] ?? 0;
    const input = h("input.number", {
      type: "number",
      min: 0,
      max: 100,
      value: share,
      "aria-label": `Traffic of version ${number}`,
    });
    inputs.set(number, input);
    const meter = h("span.meter", h("i"));
    meter.firstChild.style.width = `${share}%`;
    const back = number === adapter.rolls_back_to;
    const serve = () => (back ? rollBack(number) : setTraffic({ [number]: 100 }));
    const link = {
      href: `#/adapters/${name}@${number}`,
      "aria-current": number === adapter.version && "true",
    };
    const mark = refused && [" ", h("span.chip.bad", { title: refused.code }, "Barred")];
    return h(
      "tr",
      h("th", { scope: "row" }, h("a", link, `Version ${number}`), mark),
      h("td", h("div.share", meter, app.manages ? input : share, "%")),
      h("td", when(created)),
      h("td", size(bytes)),
      h("td", h("code", { title: digest }, digest.slice(7, 15))),
      h(
        "td.actions",
        app.manages && [
          share < 100 &&
            !refused &&
            button(".small", back ? "Roll back" : "Serve", serve, {
              "aria-label": `${back ? "Roll back to" : "Serve"} version ${number}`,
              title: "Give it all traffic",
            }),
          !share &&
            adapter.versions.length > 1 &&
            button(".small.quiet", "Delete", () => remove(number), {
              "aria-label": `Delete version ${number}`,
            }),
        ],
      ),
    );
  }

  const onsubmit = (event) => {
    event.preventDefault();
    setTraffic(wanted());
  };
  const rows = adapter.versions.toReversed().map(row);
  const form = h(
    "form",
    { onsubmit, oninput: review },
    table(["Version", "Traffic", "Added", "Size", "Digest", ""], rows),
    footer,
    errors,
  );
  return card("Versions", form);
}

/** Traffic is in weights, which need not add up to 100. No version that has any is shown as 0. */
function percentages(weights) {
  const total = Object.values(weights).reduce((sum, weight) => sum + weight, 0);
  return Object.fromEntries(
    Object.entries(weights).map(([n, weight]) => [
      n,
      Number(((100 * weight) / total).toPrecision(4)),
    ]),
  );
}
