// The page's three kinds of chart, drawn by Chart.js. It paints on a canvas, so a label is never markup.

import { h } from "./dom.js";
import { count, size } from "./format.js";
import { t } from "./i18n.js";

const COLOURS = ["#3b6fe0", "#e8862a", "#2a9d78", "#a264d6", "#d9536f", "#7d8a9c", "#c2a425", "#35a9cc"];
const colour = (number) => COLOURS[number % COLOURS.length];
const style = (name) => getComputedStyle(document.body).getPropertyValue(name);
const titled = (text) => ({ title: { display: true, text } });

/** Free the charts within an element that is about to be emptied. */
export function destroyCharts(element) {
  for (const canvas of element.querySelectorAll("canvas")) Chart.getChart(canvas)?.destroy();
}

/** A figure whose `draw(configuration)` makes the chart, or changes its data in place. */
function figure(title) {
  const canvas = h("canvas", { role: "img", "aria-label": title });
  const element = h("figure.stack.tight", h("figcaption", h("h3", title)), h(".chart", canvas));
  Object.assign(Chart.defaults, { color: style("--quiet"), borderColor: style("--line"), animation: false });
  Object.assign(Chart.defaults.plugins.legend, { position: "bottom" });
  Chart.defaults.plugins.legend.labels.boxWidth = 12;
  Chart.defaults.font.family = style("font-family");
  element.draw = ({ type, data, options }) => {
    const chart = Chart.getChart(canvas) ?? new Chart(canvas, { type });
    Object.assign(chart, { data, options: { maintainAspectRatio: false, ...options } });
    chart.update();
    return element;
  };
  return element;
}

/** A chart of metrics by step. `show` takes a list of [label, points]. */
export function curveChart(title) {
  const element = figure(title);
  element.show = (curves, totalSteps) => {
    const datasets = curves.map(([label, points], number) => ({
      label,
      data: points.map(([x, y]) => ({ x, y })),
      borderColor: colour(number),
      backgroundColor: colour(number),
      borderWidth: 2,
      pointRadius: points.length > 20 ? 0 : 2.5,
    }));
    const x = { type: "linear", min: 0, suggestedMax: totalSteps, ticks: { precision: 0 }, ...titled(t("Step")) };
    const interaction = { mode: "nearest", axis: "x", intersect: false };
    const plugins = { legend: { display: curves.length > 1 } };
    return element.draw({ type: "line", data: { datasets }, options: { scales: { x }, interaction, plugins } });
  };
  return element;
}

export function lengthChart({ width, counts }) {
  const labels = counts.map((_, bar) => (width > 1 ? `${bar * width + 1}–${(bar + 1) * width}` : `${bar + 1}`));
  const datasets = [{ label: t("Examples"), data: counts, backgroundColor: colour(0), categoryPercentage: 1 }];
  const x = { grid: { display: false }, ticks: { maxRotation: 0, maxTicksLimit: 8 }, ...titled(t("Length in tokens")) };
  const scales = { x, y: { ticks: { precision: 0, callback: count }, ...titled(t("Examples")) } };
  const options = { scales, plugins: { legend: { display: false } } };
  return figure(t("How long the examples are")).draw({ type: "bar", data: { labels, datasets }, options });
}

/** Stacked bars of memory. `parts` is a list of [label, bytes in each row]. */
export function memoryChart(rows, parts) {
  const datasets = parts.map(([label, bytes, fixed], number) => ({
    label,
    data: bytes.map((each) => each / 2 ** 30),
    backgroundColor: fixed ?? colour(number),
  }));
  const scales = { x: { stacked: true, ...titled("GiB") }, y: { stacked: true, grid: { display: false } } };
  const tooltip = { callbacks: { label: ({ dataset, raw }) => `${dataset.label}: ${size(raw * 2 ** 30)}` } };
  const options = { indexAxis: "y", scales, plugins: { tooltip } };
  return figure(t("Where the memory goes")).draw({ type: "bar", data: { labels: rows, datasets }, options });
}
