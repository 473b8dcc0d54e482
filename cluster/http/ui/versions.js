// An adapter's versions, and the traffic between them.

import { adapterPath, call } from "./api.js";
import { act, button, card, confirmed, fill, h, size, table, toast, when } from "./dom.js";

/** `changed(version)` is told which version to show next. */
export function versionsCard(app, adapter, changed) {
  const [{ name }, traffic] = [adapter, percentages(adapter.traffic)];
  const newest = Math.max(0, ...Object.keys(traffic));
  const [errors, footer, inputs] = [h("div"), h("div.row.end"), new Map()];

  const setTraffic = (shares) =>
    act(form, errors, async () => {
      const body = await call("PATCH", adapterPath(name), { traffic: shares });
      const parts = Object.entries(percentages(body.traffic)).map(
        ([number, share]) => `version ${number} (${share}%)`,
      );
      toast(`${name} now serves ${parts.join(" and ")}.`);
      await changed(body.version);
    });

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

  function row({ version: number, created, bytes, digest }) {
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
    const verb = number < newest ? "Roll back" : "Serve";
    const link = {
      href: `#/adapters/${name}@${number}`,
      "aria-current": number === adapter.version && "true",
    };
    return h(
      "tr",
      h("th", { scope: "row" }, h("a", link, `Version ${number}`)),
      h("td", h("div.share", meter, app.manages ? input : share, "%")),
      h("td", when(created)),
      h("td", size(bytes)),
      h("td", h("code", { title: digest }, digest.slice(7, 15))),
      h(
        "td.actions",
        app.manages && [
          share < 100 &&
            button(".small", verb, () => setTraffic({ [number]: 100 }), {
              "aria-label": `${verb} ${number < newest ? "to " : ""}version ${number}`,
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
