import { card, h, patch } from "../dom.js";
import * as format from "../format.js";
import { lineChart } from "./chart.js";
import { isElastic } from "./job_parts.js";

// A worker this much slower than the median is marked.
const STRAGGLER = 1.25;
const STEP_PARTS = {
  compute_ms: "Compute",
  wait_ms: "Network wait",
  codec_ms: "Codec",
  data_ms: "Data wait",
};

const MEANS = "Each point is the mean of what was logged since the point before.";

export function jobCharts(signal, spec) {
  const [kinds, isLoss] = [format.scoreKinds(spec), (kind) => kind.name === "eval_loss"];
  const scores = kinds.filter((kind) => !isLoss(kind));
  const charts = [
    [{ title: "Loss" }, { loss: "Training", ...(kinds.some(isLoss) && { eval_loss: "Validation" }) }],
    [
      {
        title: scores[0].heading,
        spell: format.scoreSpelling(scores[0]),
        waiting: "The first evaluation is still to come.",
      },
      Object.fromEntries(scores.map((kind) => [kind.name, kind.heading])),
    ],
    [
      { title: "Where a step's time goes", spell: format.milliseconds, fromZero: true },
      STEP_PARTS,
      "Compression shortens the network wait, and costs codec time.",
    ],
    [
      { title: "Compression ratio", spell: format.ratio, fromZero: true },
      { overall_ratio: "All bytes", compression_ratio: "Steps alone" },
      "What dense training would have sent so far, over what was sent. All bytes include the validations.",
    ],
    [
      { title: "Residual norm", fromZero: true },
      { residual_norm: "Norm" },
      "What a worker has not sent yet. It should not keep growing.",
    ],
    [
      { title: "Workers", spell: format.count, fromZero: true, stepped: "until", whole: true },
      { workers: "Workers" },
      "Those that are there share each step's samples.",
    ],
  ].map(([options, fields, hint]) => ({ ...lineChart(signal, options), title: options.title, fields, hint }));
  const workers = h("div", { class: "bars" });
  const cards = charts.map(({ title, hint, element }) => card(title, hint, element));
  const [ratio, residual, workerCount] = cards.slice(-3);
  const speeds = card(
    "Each worker's speed",
    "Its recent steps, without waiting. All wait for the slowest.",
    workers,
  );
  cards.splice(3, 0, speeds);

  const [loss, score] = cards;
  const own = new Map(); // the charts of a script's figures, by name

  function drawOwn(axis, metrics) {
    for (const name of new Set(metrics.flatMap((metric) => Object.keys(metric.logged)))) {
      if (name === spec.script.score) continue;
      if (!own.has(name)) {
        own.set(name, lineChart(signal, { title: name }));
        cards[2].before(card(name, MEANS, own.get(name).element));
      }
      const read = ({ logged }) => (Object.hasOwn(logged, name) ? logged[name] : null);
      own.get(name).draw(axis, [{ label: name, metrics, read }]);
    }
    loss.hidden = !metrics.some((metric) => metric.loss != null);
    score.hidden = !spec.script.score;
    speeds.hidden = residual.hidden = true;
  }

  // `initial` are the scores from before the first step.
  function draw(axis, metrics, initial) {
    const points = [{ step: 0, elapsed_s: 0, bytes_sent: 0, other_bytes: 0, scores: initial }, ...metrics];
    for (const chart of charts) {
      const read = (field) => (m) => m.scores[field] ?? m[field];
      const line = ([field, label]) => ({ label, metrics: points, read: read(field) });
      const lines = Object.entries(chart.fields).map(line);
      chart.draw(
        axis,
        lines.filter(({ read }) => points.some((metric) => read(metric) != null)),
      );
    }
    const varies = new Set(metrics.map((metric) => metric.workers).filter(Boolean)).size > 1;
    workerCount.hidden = !varies && !isElastic(spec.cluster);
    const exchanges = metrics.length ? metrics.at(-1).bytes_sent > 0 : spec.cluster.workers > 1;
    ratio.hidden = residual.hidden = !exchanges;
    speeds.hidden = !varies && spec.cluster.workers === 1;
    patch(workers, workerBars(metrics));
    if (spec.script) drawOwn(axis, metrics);
  }
  return { element: h("div", { class: "grid" }, cards), draw };
}

function workerBars(metrics) {
  const count = metrics.at(-1)?.worker_ms.length;
  if (!count) return h("p", { class: "hint" }, "Nothing has been recorded yet.");
  const recent = metrics.slice(-10).filter((metric) => metric.worker_ms.length === count);
  const times = recent[0].worker_ms.map((_, rank) => median(recent.map((metric) => metric.worker_ms[rank])));
  const [usual, longest] = [median(times), Math.max(...times)];
  return times.map((time, rank) => {
    const lags = time > STRAGGLER * usual;
    return [
      h("span", {}, `Rank ${rank}`),
      h("div", { class: lags ? "bar warn" : "bar", style: { width: `${(100 * time) / longest}%` } }),
      h("span", {}, format.milliseconds(time), lags && ", a straggler"),
    ];
  });
}

function median(values) {
  return values.toSorted((a, b) => a - b)[(values.length - 1) >> 1];
}
