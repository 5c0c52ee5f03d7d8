// Several runs' curves over each other.
import { metricsOf, orNull } from "../api.js";
import { card, choice, h } from "../dom.js";
import * as format from "../format.js";
import { AXES, AXIS_TITLES, chosenAxis, lineChart } from "./chart.js";

// Methods differ a hundredfold in bytes.
const BYTES = { ...AXES.bytes, logarithmic: true };
const WAITING = "The first evaluation is still to come.";

// Each of the score `kinds` gets charts of its own. `draw` takes runs as {label, id, isActive},
// and where their times are projected, `addedMs` for each step and `addedPerByte` outside the steps.
export function curves({ signal, query, remember }, kinds) {
  const scores = kinds.map((kind) => {
    const options = { title: kind.heading, spell: format.scoreSpelling(kind), waiting: WAITING };
    return { kind, chart: lineChart(signal, options), byBytes: lineChart(signal, options) };
  });
  const losses = lineChart(signal, { title: "Training loss" });
  const steps = lineChart(signal, { title: "Step time", spell: format.milliseconds, fromZero: true });
  const ended = new Map();
  let [lines, isProjected] = [[], false];

  function redraw() {
    const name = chosenAxis(query);
    const inTime = isProjected && name === "time";
    const axis = name === "bytes" ? BYTES : inTime ? { ...AXES.time, title: "Time, projected" } : AXES[name];
    const reading = (read) =>
      lines.map((line) => ({ ...line, read })).filter(({ metrics }) => metrics.some((m) => read(m) != null));
    for (const { kind, chart, byBytes } of scores) {
      const scored = reading((metric) => metric.scores[kind.name]);
      chart.draw(axis, scored);
      byBytes.draw(BYTES, scored);
      entitle(chart, kind.heading, inTime);
    }
    losses.draw(
      axis,
      reading((metric) => metric.loss),
    );
    steps.draw(
      axis,
      reading((metric) => metric.step_ms),
    );
    entitle(losses, "Training loss", inTime);
    entitle(steps, isProjected ? "Step time" : "Step time, as measured", isProjected);
  }

  async function draw(runs) {
    const load = async ({ label, id, isActive, addedMs = 0, addedPerByte = 0 }) => {
      const metrics = (!isActive && ended.get(id)) || (await metricsOf(id).catch(orNull)) || [];
      ended.set(id, !isActive && metrics);
      const shifted = (m) => ({
        ...m,
        step_ms: Math.max(m.step_ms + addedMs, 0),
        elapsed_s: Math.max(m.elapsed_s + (m.step * addedMs) / 1000 + m.other_bytes * addedPerByte, 0),
      });
      return { label, metrics: metrics.map(shifted) };
    };
    lines = await Promise.all(runs.map(load));
    isProjected = runs.some((run) => run.addedMs !== undefined);
    redraw();
  }

  const chooser = choice("Plot against", AXIS_TITLES, chosenAxis(query), (name) => {
    remember("x", name);
    redraw();
  });
  const grid = h(
    "div",
    { class: "grid" },
    scores.map(({ kind, chart, byBytes }) => [
      card(kind.heading, "On the validation data.", chart.element),
      card(
        `${kind.heading} against bytes`,
        "All that each worker sent, on a logarithmic scale. Further left is cheaper.",
        byBytes.element,
      ),
    ]),
    card("Training loss", null, losses.element),
    card("Step time, as measured", null, steps.element),
  );
  return { element: h("div", { class: "stack" }, chooser, grid), draw };
}

function entitle(chart, title, isProjected) {
  chart.element.closest(".card").querySelector("h2").textContent = isProjected
    ? `${title}, projected`
    : title;
}
