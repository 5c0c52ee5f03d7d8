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
    const chart = lineChart(signal, { title, spell, fromZero: true, stepped: "from", whole: true });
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
    const changes = asRecords(decisions, metrics);
    for (const { field, title, chart } of charts)
      chart.draw(axis, [{ label: title, metrics: changes, read: (change) => change[field] }]);
    const row = ({ step, ratio, every, delay, reason }) => ({
      key: step,
      cells: [format.count(step), format.ratio(ratio), String(every), String(delay), reason],
    });
    const columns = [...["From step", "Ratio", "Period", "Delay"].map((title) => [title, "figure"]), "Why"];
    patch(list, table(columns, decisions.map(row)));
  }
  return { element, draw };
}

// Each decision at its own step, with the time and the bytes between the records around it.
function asRecords(decisions, metrics) {
  const last = metrics.at(-1);
  const made = decisions.filter(({ step }) => step <= last?.step);
  const place = (decision) => {
    const after = metrics.findIndex(({ step }) => step >= decision.step);
    const [a, b] = [metrics[after - 1] ?? { step: 0, elapsed_s: 0, bytes_sent: 0 }, metrics[after]];
    const between = (name) => a[name] + ((b[name] - a[name]) * (decision.step - a.step)) / (b.step - a.step);
    return { ...decision, elapsed_s: between("elapsed_s"), bytes_sent: between("bytes_sent") };
  };
  return made.length ? [...made, { ...made.at(-1), step: last.step }].map(place) : [];
}
