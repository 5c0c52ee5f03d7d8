import { isActive, post, request } from "../api.js";
import { h, loading, note, patch } from "../dom.js";
import * as format from "../format.js";
import { footnote, resultTable } from "../parts/comparison_table.js";
import { curves } from "../parts/curves.js";
import { action, comparisonBadge, forceStop, workOf } from "../parts/job_parts.js";

const LINKS_MBIT = [10, 25, 50, 100, 250, 500, 1000, 2500, 10000, 25000, 100000];
const LATENCIES_MS = [1, 5, 10, 25, 50, 100, 200];
const LINK_RANGES = { mbit: [0.1, 1e7], ms: [0.001, 10000] };
const USUAL_MORE_SEEDS = 2;

export function comparisonPage(page) {
  const { root, query } = page;
  const path = `v1/comparisons/${encodeURIComponent(page.id)}`;
  const [top, results] = [h("div", { class: "stack" }, loading()), h("div", { class: "stack" })];
  const messages = h("div");
  const button = (title, act, properties) =>
    action(title, act, messages, () => refresh(), { "data-key": title, ...properties });
  const done = new Set();
  let charts;

  // The buttons stay until the next refresh, so a second press could come before it.
  async function once(what, act) {
    if (done.has(what)) return;
    done.add(what);
    await act().catch((error) => {
      done.delete(what);
      throw error;
    });
  }

  const ignored = Object.entries(LINK_RANGES).flatMap(([name, [least, most]]) => {
    const value = Number(query.get(name));
    if (value >= least && value <= most) return [];
    page.remember(name, null);
    return value === 0 ? [] : `The address's ${name} is ignored, as it is not from ${least} to ${most}.`;
  });

  function link() {
    const given = { bandwidth_mbit: Number(query.get("mbit")), added_latency_ms: Number(query.get("ms")) };
    return new URLSearchParams(Object.entries(given).filter(([, value]) => value));
  }

  async function remove({ name, entries }, withJobs) {
    const jobs = entries.flatMap((entry) => entry.job_ids).length;
    const fate = withJobs ? `Its ${jobs} jobs go too, with their models.` : "Its jobs stay.";
    if (!confirm(`Delete the comparison ${name}? ${fate}`)) return;
    await request(`${path}?with_jobs=${withJobs}`, { method: "DELETE" });
    location.hash = "#/comparisons";
  }

  function actions(comparison) {
    const { state, entries, runs_stopped, runs_failed, mistake } = comparison;
    const clone = `#/new?compare=1&comparison=${comparison.id}`;
    const lacksRuns = runs_failed > 0 || entries.some(({ runs }) => runs.some((run) => run.missing));
    const isStopping =
      runs_stopped && !entries.some(({ runs }) => runs.some((run) => run.state === "queued"));
    const report = h("a", { class: "button", href: `${path}/report?${link()}` }, "Export as HTML");
    if (state === "running") {
      return [
        button("Stop all", () => post(`${path}/stop`)),
        Boolean(isStopping) && button("Force stop", () => forceStop(path)),
      ];
    }
    return [
      lacksRuns && !mistake && button("Resume", () => post(`${path}/resume`)),
      h("a", { class: mistake ? "button primary" : "button", href: clone }, "Clone"),
      report,
      button("Delete", () => remove(comparison, false)),
      button("Delete with its jobs", () => remove(comparison, true)),
    ];
  }

  // The service shows no values of a script's variables, so those are typed into the form again.
  function nextSteps({ recommendation: { label, spec, more_seeds }, entries, runs }) {
    const run = entries.find((entry) => entry.label === label).job_ids[0];
    async function start() {
      const hasVariables = Object.keys(spec.script?.env ?? {}).length > 0;
      location.hash = hasVariables ? `#/new?from=${run}` : `#/jobs/${(await post("v1/jobs", spec)).id}`;
    }
    async function extend() {
      const question = `How many more seeds? Each takes ${entries.length} runs.`;
      const answer = !done.has(runs) && prompt(question, more_seeds ?? USUAL_MORE_SEEDS);
      if (answer) await once(runs, () => post(`${path}/seeds`, { count: answer.trim() }));
    }
    return h(
      "div",
      { class: "row wraps" },
      button(`Start a job with ${label}`, () => once("job", start), { class: "primary" }),
      button("Add seeds", extend),
    );
  }

  root.append(messages, top);
  const refresh = page.keepFresh(async () => {
    const comparison = await request(`${path}?${link()}`);
    const { name, entries, seeds, recommendation, request: asked } = comparison;
    const finished = entries.reduce((sum, entry) => sum + entry.succeeded, 0);
    const about = `${workOf(asked.spec)} · ${asked.spec.cluster.workers} workers · ${finished} of ${comparison.runs} runs finished`;
    const title = h("h1", {}, name, " ", comparisonBadge(comparison));
    page.setTitle(name);
    patch(
      top,
      h(
        "div",
        { class: "row" },
        h("div", { class: "grows" }, title, h("p", { class: "hint" }, about)),
        actions(comparison),
      ),
      ignored.map((text) => note("warn", text)),
      note("verdict", comparison.verdict),
      recommendation && nextSteps(comparison),
    );
    patch(results, resultTable(comparison), footnote(comparison));
    if (!charts) {
      charts = curves(page, [format.mainKind(asked.spec)]);
      root.append(whatIf(page, refresh), results, charts.element);
    }
    const isProjected = link().size > 0;
    const lines = entries.flatMap(({ label, runs }) => {
      const run = runs.find((r) => r.job_id && r.seed === (seeds[0] ?? r.seed));
      if (!run || (isProjected && run.added_ms == null)) return [];
      const added = { addedMs: run.added_ms ?? undefined, addedPerByte: run.added_s_per_other_byte ?? 0 };
      return { label, id: run.job_id, isActive: isActive(run), ...added };
    });
    await charts.draw(lines);
  });
}

function whatIf({ query, remember }, refresh) {
  function menu(name, usual, unchanged, spell, properties) {
    const chosen = Number(query.get(name));
    const values = [...new Set([...usual, chosen])].filter(Boolean).sort((a, b) => a - b);
    const option = (value) => h("option", { value, selected: value === chosen }, spell(value));
    function onchange(event) {
      remember(name, event.target.value);
      refresh();
    }
    return h(
      "select",
      { onchange, ...properties },
      h("option", { value: "" }, unchanged),
      values.map(option),
    );
  }
  return h(
    "div",
    { class: "row" },
    h("label", { for: "link" }, "What if the link were different?"),
    menu("mbit", LINKS_MBIT, "The measured rate", format.bandwidth, { id: "link" }),
    menu("ms", LATENCIES_MS, "The measured latency", (ms) => `${ms} ms more for a round trip`, {
      "aria-label": "Latency",
    }),
  );
}
