// The ratio, the period and the delay of gsbp's exchange over time, and why each was chosen.
import { card, h, patch, table } from "../dom.js";
import * as format from "../format.js";
import { lineChart } from "./chart.js";

const CHARTS = [
  ["ratio", "Ratio in use", format.ratio, "A lower ratio sends more bytes, and reaches a better model."],
  ["every", "Period in use", format.number, "A longer period meets the link's latency less often."],
  ["delay", "Delay in use", format.number, "Each step of delay hides more time, and costs some quality."],
];

export function decisionCharts(signal) {
  const charts = CHARTS.map(([field, title, spell, hint]) => {
    const chart = lineChart(signal, { title, spell, fromZero: true, stepped: true, whole: true });
    return { field, title, chart, element: card(title, hint, chart.element) };
  });
  const list = h("div", { id: "decisions" });
  const grid = h(
    "div",
    { class: "grid" },
    charts.map(({ element }) => element),
  );
  const element = h("div", { class: "stack" }, grid, list);

  function draw(axis, metrics, decisions) {
    element.hidden = !decisions.length;
    for (const { field, title, chart } of charts)
      chart.draw(axis, [{ label: title, metrics, read: (metric) => metric[field] }]);
    const row = ({ step, ratio, every, delay, reason }) => ({
      key: step,
      cells: [format.count(step), format.ratio(ratio), String(every), String(delay), reason],
    });
    const columns = [...["From step", "Ratio", "Period", "Delay"].map((title) => [title, "figure"]), "Why"];
    patch(list, table(columns, decisions.map(row)));
  }
  return { element, draw };
}
