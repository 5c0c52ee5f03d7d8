import { h, table } from "../dom.js";
import * as format from "../format.js";

const isProjected = (comparison) =>
  Boolean(comparison.projected_for_mbit || comparison.projected_for_latency_ms);

export function resultTable(comparison) {
  const { entries, target, request: asked } = comparison;
  const projected = isProjected(comparison) ? ", projected" : "";
  const kind = format.mainKind(asked.spec);
  const spell = format.scoreSpelling(kind);
  const margin = (estimate) => (estimate.margin == null ? "" : ` ± ${format.amount(kind, estimate.margin)}`);
  const figures = [
    kind.heading,
    kind.unit ? `Against dense, ${kind.unit}` : "Against dense",
    "Ratio of all bytes",
    "Ratio of the steps",
    "Sent in steps",
    "Other bytes",
    `Step${projected}`,
    `Speed against dense${projected}`,
    `Time to ${target == null ? "target" : spell(target)}${projected}`,
  ];
  const row = (entry) => ({
    key: entry.label,
    cells: [
      entry.label,
      entry.score ? spell(entry.score.mean) + margin(entry.score) : "–",
      entry.difference
        ? format.amount(kind, entry.difference.mean, "exceptZero") + margin(entry.difference)
        : "–",
      format.ratio(entry.overall_ratio),
      format.ratio(entry.compression_ratio),
      format.bytes(entry.bytes_sent),
      format.bytes(entry.other_bytes),
      format.milliseconds(entry.step_ms),
      speed(entry),
      entry.score && target != null && entry.time_to_target_s == null
        ? "not reached"
        : format.duration(entry.time_to_target_s),
      h("div", { class: "row wraps" }, entry.runs.map(runLink)),
    ],
  });
  const columns = [["Method", "name"], ...figures.map((title) => [title, "figure"]), "Seeds"];
  const made = table(columns, entries.map(row));
  made.classList.add("stacks");
  return made;
}

function speed({ speedup, speedup_interval: reach }) {
  if (!speedup) return "–";
  return `${speedup.toFixed(2)}x${reach ? ` (${reach.map((end) => end.toFixed(2)).join(" to ")})` : ""}`;
}

function runLink({ seed, state: own, job_id, missing }) {
  const state = missing && own === "succeeded" ? "left out" : own;
  const text = state === "succeeded" ? `${seed}` : `${seed}: ${state}`;
  return h(job_id ? "a" : "span", { class: `state ${state}`, href: job_id && `#/jobs/${job_id}` }, text);
}

export function footnote(comparison) {
  const { seeds } = comparison;
  const over = seeds.length
    ? `All figures are over seed${seeds.length > 1 ? "s" : ""} ${seeds.join(", ")}, and the curves show seed ${seeds[0]}. `
    : "";
  const covered = format.mainKind(comparison.request.spec).is_share
    ? "allow for the size of the validation set"
    : "show only how the seeds vary";
  const method = `Intervals are 95%, and ${covered}. Times are at each run's steady pace.`;
  const projection = " Projected times come from the measured compute, bytes, period and delay.";
  return h("p", { class: "hint" }, over, method, isProjected(comparison) && projection);
}
