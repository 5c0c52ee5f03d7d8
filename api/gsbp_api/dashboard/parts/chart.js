import { h } from "../dom.js";
import * as format from "../format.js";

const HEIGHT = 220;
const LARGEST = 1e30; // uPlot finds no ticks for a wider range
const WHOLE_TICKS = [1, 2, 5, 10, 20, 50, 100, 200, 500, 1000];
export const AXES = {
  step: { title: "Steps", read: (metric) => metric.step, spell: format.count },
  time: { title: "Time", read: (metric) => metric.elapsed_s, spell: format.duration },
  bytes: { title: "Bytes sent", read: format.allBytes, spell: format.bytes },
};
export const AXIS_TITLES = Object.fromEntries(Object.entries(AXES).map(([name, axis]) => [name, axis.title]));

export const chosenAxis = (query) => (Object.hasOwn(AXES, query.get("x")) ? query.get("x") : "step");
export const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();

// Lines through metrics. `draw` takes an axis, and lines as {label, metrics, read}.
// A `stepped` line holds each value "from" its point on, or "until" its point.
export function lineChart(
  signal,
  { title, spell = format.number, fromZero = false, stepped, whole, waiting },
) {
  const placeholder = h("p", { class: "hint" }, waiting ?? "Nothing has been recorded yet.");
  const element = h("div", { class: "chart", role: "group", "aria-label": `Chart: ${title}` }, placeholder);
  let plot, shape, latest;

  function draw(axis, lines) {
    latest = [axis, lines];
    const tables = lines.map(({ metrics, read }) => {
      const points = new Map(metrics.filter((m) => read(m) != null).map((m) => [axis.read(m), read(m)]));
      if (axis.logarithmic) points.delete(0);
      return [[...points.keys()], [...points.values()].map((y) => Math.min(Math.max(y, -LARGEST), LARGEST))];
    });
    const total = tables.reduce((sum, [xs]) => sum + xs.length, 0);
    const next = JSON.stringify([total > 0, axis, lines.map((line) => line.label), colour("--text")]);
    element.dataset.points = total;
    if (stepped) element.dataset.steps = JSON.stringify(tables[0]);
    if (next !== shape) {
      shape = next;
      plot?.destroy();
      element.replaceChildren(...(total ? [] : [placeholder]));
      plot = total ? new uPlot(options(axis, lines), uPlot.join(tables), element) : null;
    } else plot?.setData(uPlot.join(tables));
  }

  function options(axis, lines) {
    const colours = colour("--series").split(" ");
    const style = {
      stroke: colour("--faint"),
      grid: { stroke: colour("--line"), width: 1 },
      ticks: { show: false },
    };
    const labels = (spelling) => (_, ticks) => ticks.map((tick) => (tick == null ? "" : spelling(tick)));
    // Away from the cursor, the legend shows each line's last value.
    const shown = (spelling) => (u, value, series, index) =>
      spelling(index == null ? u.data[series].findLast((v) => v != null) : nearest(u.data[series], index));
    const shownPlace = (u, value, series, index) =>
      index == null && u.data.some((values) => values.at(-1) == null)
        ? "each line's last"
        : shown(axis.spell)(u, value, series, index);
    return {
      width: element.clientWidth,
      height: HEIGHT,
      padding: [10, 24, 0, 0],
      scales: {
        x: { time: false, distr: axis.logarithmic ? 3 : 1 },
        y: fromZero ? { range: (_, low, high) => [0, 1.1 * high || 1] } : {},
      },
      axes: [
        { ...style, size: 28, space: 75, values: labels(axis.spell) },
        { ...style, size: 62, values: labels(spell), ...(whole && { incrs: WHOLE_TICKS }) },
      ],
      series: [
        { label: axis.title, value: shownPlace },
        ...lines.map(({ label }, index) => ({
          label,
          stroke: colours[index % colours.length],
          dash: index < colours.length ? [] : [6, 4],
          width: 2,
          spanGaps: true,
          ...(stepped && { paths: uPlot.paths.stepped({ align: stepped === "from" ? 1 : -1 }) }),
          value: shown(spell),
        })),
      ],
    };
  }

  const resizing = new ResizeObserver(() => plot?.setSize({ width: element.clientWidth, height: HEIGHT }));
  resizing.observe(element);
  addEventListener("theme", () => latest && draw(...latest), { signal });
  signal.addEventListener("abort", () => {
    resizing.disconnect();
    plot?.destroy();
  });
  return { element, draw };
}

function nearest(values, index) {
  return values.slice(0, index + 1).findLast((value) => value != null);
}
