import { post, request } from "../api.js";
import { h, loading, note, patch, table } from "../dom.js";
import * as format from "../format.js";
import { curves } from "../parts/curves.js";
import { action, badge, jobLink } from "../parts/job_parts.js";

const LINKS_MBIT = [10, 25, 50, 100, 250, 500, 1000, 2500, 10000, 25000, 100000];

export function comparisonPage(page) {
  const { root, query } = page;
  const path = `v1/comparisons/${encodeURIComponent(page.id)}`;
  const [top, results, messages] = [
    h("div", { class: "stack" }, loading()),
    h("div", { class: "stack" }),
    h("div"),
  ];
  let charts;

  root.append(messages, top);
  const refresh = page.keepFresh(async () => {
    const mbit = query.get("mbit");
    const comparison = await request(
      mbit ? `${path}?${new URLSearchParams({ bandwidth_mbit: mbit })}` : path,
    );
    const { name, state, entries, request: asked } = comparison;
    const stop = state === "running" && action("Stop all", () => post(`${path}/stop`), messages, refresh);
    const { model, data, cluster } = asked.spec;
    const about = `${model.name} · ${data.name} · ${cluster.workers} workers · ${comparison.runs_ended} of ${comparison.runs} runs ended`;
    page.setTitle(name);
    patch(
      top,
      h(
        "div",
        { class: "row" },
        h("div", { class: "grows" }, h("h1", {}, name, " ", badge({ state })), h("p", { class: "hint" }, about)),
        stop,
      ),
      note("verdict", comparison.verdict),
      entries.map(
        ({ label, problem }) => problem && note("bad", `${label} failed: ${format.sentence(problem)}`),
      ),
    );
    patch(results, resultTable(comparison), footnote(comparison));
    if (!charts) {
      charts = curves(page, format.mainKind(asked.spec));
      root.append(whatIf(page, refresh), results, charts.element);
    }
    const firstSeeds = entries.filter((entry) => entry.job_ids.length);
    await charts.draw(
      firstSeeds.map(({ label, job_ids }) => ({ label, id: job_ids[0], isActive: state === "running" })),
    );
  });
}

function whatIf({ query, remember }, refresh) {
  const chosen = Number(query.get("mbit"));
  const links = [...new Set([...LINKS_MBIT, chosen])].filter(Boolean).sort((a, b) => a - b);
  const option = (mbit) =>
    h("option", { value: mbit, selected: mbit === chosen }, `Projected for ${format.bandwidth(mbit)}`);
  function onchange(event) {
    remember("mbit", event.target.value);
    refresh();
  }
  return h(
    "div",
    { class: "row" },
    h("label", { for: "link" }, "What if the link were different?"),
    h("select", { id: "link", onchange }, h("option", { value: "" }, "As measured"), links.map(option)),
  );
}

function resultTable({ entries, target, projected_for_mbit, request: asked }) {
  const projected = projected_for_mbit ? ", projected" : "";
  const kind = format.mainKind(asked.spec);
  const spell = format.scoreSpelling(kind);
  const margin = (estimate) => (estimate.margin == null ? "" : ` ± ${format.amount(kind, estimate.margin)}`);
  const signed = (value) => format.amount(kind, value, "exceptZero");
  const figures = [
    kind.heading,
    `Against dense, ${kind.unit}`,
    "Ratio",
    "Sent by each worker",
    `Step${projected}`,
    `Speed against dense${projected}`,
    `Time to ${target == null ? "target" : spell(target)}${projected}`,
  ];
  const row = (entry) => ({
    key: entry.label,
    cells: [
      entry.label,
      entry.score ? spell(entry.score.mean) + margin(entry.score) : "–",
      entry.difference ? signed(entry.difference.mean) + margin(entry.difference) : "–",
      format.ratio(entry.compression_ratio),
      format.bytes(entry.bytes_sent),
      format.milliseconds(entry.step_ms),
      entry.speedup ? `${entry.speedup.toFixed(2)}x` : "–",
      entry.score && target != null && entry.time_to_target_s == null
        ? "not reached"
        : format.duration(entry.time_to_target_s),
      h(
        "div",
        { class: "row" },
        entry.job_ids.map((id, index) => jobLink(id, `#${index + 1}`)),
      ),
    ],
  });
  return table([["Method", "tight"], ...figures.map((title) => [title, "figure"]), "Runs"], entries.map(row));
}

function footnote({ projected_for_mbit }) {
  const projection =
    " Projected times come from the measured compute, codec and bytes, at the same latency.";
  const text =
    "Means over seeds, ± a 95% interval. Differences pair runs on the same seed. The curves show each method's first run.";
  return h("p", { class: "hint" }, text, projected_for_mbit && projection);
}
