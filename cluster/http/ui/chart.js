// A bar for each day. The table under it has the same numbers, for those who cannot see it.

import { h } from "./dom.js";

const compact = new Intl.NumberFormat([], { notation: "compact" });
const shortDay = (day) =>
  new Date(day).toLocaleDateString([], { month: "short", day: "numeric", timeZone: "UTC" });

/** `days` are rows with a `day`. Each of `series` is a field of theirs and its name, lowest first. */
export function dayChart(days, series, label) {
  const total = (one) => series.reduce((sum, [name]) => sum + one[name], 0);
  const top = roundUp(Math.max(...days.map(total), 2));
  const bars = days.map((one) => {
    const amounts = series.map(([name, words]) => `${one[name].toLocaleString()} ${words}`);
    const parts = series.map(([name], i) => {
      const part = h(`i.series-${i}`, { hidden: !one[name] });
      part.style.height = `${(100 * one[name]) / top}%`;
      return part;
    });
    return h("div.bar", { title: `${one.day}: ${amounts.join(", ")}` }, parts);
  });
  const marked = [days[0], days[Math.floor(days.length / 2)], days.at(-1)];
  return h(
    "figure",
    h(
      "div.chart",
      { role: "img", "aria-label": label },
      h(
        "div.scale",
        [top, top / 2, 0].map((value) => h("span", compact.format(value))),
      ),
      h("div.plot", bars),
      h(
        "div.days",
        marked.map(({ day }) => h("span", shortDay(day))),
      ),
    ),
    h(
      "figcaption.legend",
      series.map(([, words], i) => h("span", h(`i.cell.series-${i}`), words)),
    ),
  );
}

/** Returns a round number that is no less, and whose half is whole. */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 3, 4, 6, 8, 10].map((n) => n * power).find((n) => n >= value && n % 2 === 0);
}
