// Several runs' curves over each other.
import { metricsOf } from "../api.js";
import { card, choice, h } from "../dom.js";
import * as format from "../format.js";
import { AXES, AXIS_TITLES, chosenAxis, lineChart } from "./chart.js";

// Methods differ a hundredfold in bytes.
const BYTES = { ...AXES.bytes, logarithmic: true };

// `draw` takes runs as {label, id, isActive}.
export function curves({ signal, query, remember }, kind) {
  const [score, readScore] = [kind.heading, (metric) => metric.scores[kind.name]];
  const options = { title: score, spell: format.scoreSpelling(kind), waiting: "The first evaluation is still to come." };
  const [scores, byBytes] = [lineChart(signal, options), lineChart(signal, options)];
  const losses = lineChart(signal, { title: "Training loss" });
  const steps = lineChart(signal, { title: "Step time", spell: format.milliseconds, fromZero: true });
  const ended = new Map();
  let lines = [];

  function redraw() {
    const axis = chosenAxis(query) === "bytes" ? BYTES : AXES[chosenAxis(query)];
    const reading = (read) => lines.map((line) => ({ ...line, read }));
    scores.draw(axis, reading(readScore));
    byBytes.draw(BYTES, reading(readScore));
    losses.draw(
      axis,
      reading((metric) => metric.loss),
    );
    steps.draw(
      axis,
      reading((metric) => metric.step_ms),
    );
  }

  async function draw(runs) {
    const load = async ({ label, id, isActive }) => {
      const metrics = (!isActive && ended.get(id)) || (await metricsOf(id));
      ended.set(id, !isActive && metrics);
      return { label, metrics };
    };
    lines = await Promise.all(runs.map(load));
    redraw();
  }

  const chooser = choice("Plot against", AXIS_TITLES, chosenAxis(query), (name) => {
    remember("x", name);
    redraw();
  });
  const grid = h(
    "div",
    { class: "grid" },
    card(score, "On the validation data.", scores.element),
    card(
      `${score} against bytes`,
      "Sent by each worker, on a logarithmic scale. Further left is cheaper.",
      byBytes.element,
    ),
    card("Training loss", null, losses.element),
    card("Step time, as measured", null, steps.element),
  );
  return { element: h("div", { class: "stack" }, chooser, grid), draw };
}
