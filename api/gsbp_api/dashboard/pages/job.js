import { answerTo, isActive, jobPath, metricsOf, request } from "../api.js";
import { card, choice, h, loading, note, patch } from "../dom.js";
import * as format from "../format.js";
import { AXES, AXIS_TITLES, chosenAxis } from "../parts/chart.js";
import { dataReport } from "../parts/data_report.js";
import { decisionCharts } from "../parts/decisions.js";
import { jobCharts } from "../parts/job_charts.js";
import { action, badge, describe, jobActions, progressBar } from "../parts/job_parts.js";
import { samplingCharts } from "../parts/sampling.js";
import { scriptFiles } from "../parts/script_files.js";
import { siteList, waitingForSites } from "../parts/sites.js";
import { withLabels } from "../parts/spec_fields.js";
import { asYaml } from "../parts/spec_text.js";

const LOG_LINES = 200;
const QUIET_LOG_MS = 5000;

export function jobPage({ root, id, query, signal, remember, setTitle, keepFresh }) {
  const [path, top, messages] = [jobPath(id), h("div", { class: "stack" }, loading()), h("div")];
  const [log, specText] = [h("pre", { id: "log", tabindex: 0 }), h("pre", { tabindex: 0 })];
  const [plots, sampling] = [h("div", { class: "stack" }), samplingCharts(signal)];
  const settings = decisionCharts(signal);
  const data = dataReport(path);
  const files = scriptFiles(path);
  const sites = siteList(path, messages);
  let charts, shown;
  let saved = null; // its models and its last checkpoint
  let logged = { text: "", position: 0, at: 0 };
  let [metrics, layers, decisions, initial] = [[], [], [], {}];

  function draw() {
    const axis = AXES[chosenAxis(query)];
    sampling.element.hidden = !layers.length;
    charts.draw(axis, metrics, initial);
    settings.draw(axis, metrics, decisions);
    sampling.draw(axis, metrics, layers);
  }

  function build(job) {
    charts = jobCharts(signal, job.spec);
    const chooser = choice("Plot against", AXIS_TITLES, chosenAxis(query), (name) => {
      remember("x", name);
      draw();
    });
    const whole = h("a", { href: `${path}/logs`, target: "_blank" }, "all of it");
    plots.append(chooser, charts.element, settings.element, sampling.element);
    root.append(
      sites.element,
      data.element,
      files.element,
      plots,
      card("Log", [`The last ${LOG_LINES} lines; or see `, whole, "."], log),
    );
    root.append(h("details", { class: "card" }, h("summary", {}, "The whole spec"), specText));
  }

  async function extendLog() {
    const { body, headers } = await answerTo(`${path}/logs?tail=${LOG_LINES}&after=${logged.position}`);
    const text = (logged.text + body).split(/^/m).slice(-LOG_LINES).join("");
    logged = { text, position: headers.get("Log-Position"), at: Date.now() };
    const follows = log.scrollTop + log.clientHeight >= log.scrollHeight - 10;
    patch(log, text || "Nothing has been printed yet.");
    if (follows) log.scrollTop = log.scrollHeight;
  }

  async function remove(job) {
    const warning = job.comparison_id
      ? " It is a run of a comparison, which will have no verdict until this run is repeated."
      : "";
    if (!confirm(`Delete ${job.name}, with its models and checkpoints?${warning}`)) return;
    await request(path, { method: "DELETE" });
    location.hash = sessionStorage.getItem("list") ?? "#/jobs";
  }

  root.append(messages, top);
  const refresh = keepFresh(async () => {
    const job = await request(path);
    // Each further request is a read of the storage, which an object store charges for.
    const hasChanged = shown !== JSON.stringify(job);
    if (hasChanged) saved = await request(`${path}/models`).catch(unlessStorageFails);
    const deletion =
      !isActive(job) &&
      action(
        "Delete",
        () => remove(job),
        messages,
        () => {},
      );
    const compare = h("a", { class: "button", href: `#/new?compare=1&from=${job.id}` }, "Compare with dense");
    const hub = job.spec.sites && (await request(`${path}/sites`).catch(unlessStorageFails));
    setTitle(job.name);
    patch(
      top,
      heading(job, [jobActions(job, messages, refresh), !job.spec.sites && compare, deletion]),
      reasons(job, waitingForSites(job, hub)),
      isAlone(job) && note("alone", aloneText(job)),
      (job.progress.step > 0 || isActive(job)) && tiles(job),
      saved && ["stopped", "failed"].includes(job.state) && note("resume", whereItResumes(job, saved)),
      links(job, saved?.items ?? []),
    );
    if (!charts) build(job);
    sites.draw(job, hub, refresh);
    plots.hidden = !job.progress.step && !isActive(job);
    if (hasChanged || (isActive(job) && Date.now() - logged.at > QUIET_LOG_MS)) await extendLog();
    if (!hasChanged) return;

    await (job.spec.script ? files : data).load(job);
    [metrics, initial] = [await metricsOf(id), job.summary.initial_scores];
    if (!isActive(job)) metrics = metrics.filter((metric) => metric.step <= job.progress.step);
    if (!layers.length && metrics.some((metric) => metric.sampling))
      layers = (await request(`${path}/layers`)).items;
    const { ratio, every, delay } = job.spec.compression;
    if (ratio === "auto" || every > 1 || delay || job.spec.script)
      decisions = (await request(`${path}/decisions`)).items;
    shown = JSON.stringify(job);
    patch(specText, asYaml(job.spec));
    draw();
  });
}

// The job's state comes from the database, and is worth showing by itself.
function unlessStorageFails(error) {
  if (error.status !== 503) throw error;
  return null;
}

function whereItResumes({ progress, spec }, { checkpoint_step: step }) {
  if (spec.script) return "Resume starts the script again, with what it has saved in its folder.";
  if (step == null) return "It has no checkpoint, so Resume starts it from the beginning.";
  const again =
    progress.step > step ? `, and repeats the ${format.count(progress.step - step)} after it` : "";
  return `Resume continues from the checkpoint of step ${format.count(step)}${again}.`;
}

const isAlone = ({ spec, summary }) =>
  !spec.sites && !summary.bytes_sent && (summary.replicas ?? spec.cluster.workers) === 1;
const aloneText = ({ spec }) =>
  `${spec.cluster.workers === 1 ? "With one worker" : "With all workers in one replica"} there is nothing to exchange, so nothing is compressed.`;

function heading(job, actions) {
  const about = h(
    "p",
    { class: "hint" },
    `${describe(job.spec)} · ${format.moment(job.created_at)} · ${job.id}`,
  );
  return h(
    "div",
    { class: "row" },
    h("div", { class: "grows" }, h("h1", {}, job.name, " ", badge(job)), about),
    actions,
  );
}

function reasons({ state, stopping, reason, notice, spec }, waiting) {
  const starting = state === "starting" && "Ray is starting the workers, which takes up to half a minute";
  const usual = (["starting", "running"].includes(state) && waiting) || starting;
  const limit = format.duration(spec.cluster.stop_timeout_s);
  const saving = `It was asked to save a checkpoint and its model. Force stop ends it without them, as does waiting ${limit}`;
  const ending = `The script was sent SIGTERM. Force stop kills it, as does waiting ${limit}`;
  const text = reason ?? (stopping && state === "running" ? (spec.script ? ending : saving) : usual);
  return h(
    "div",
    { class: "stack" },
    text &&
      note(
        state === "failed" ? "bad" : state,
        state === "failed" && h("strong", {}, "It failed: "),
        ...(spec.script ? asTheScriptSaid(text) : [format.sentence(withLabels(text))]),
      ),
    notice && note("warn", format.sentence(notice)),
  );
}

// After the colon come the script's own words.
function asTheScriptSaid(text) {
  const [, ours, own] = text.match(/^(the script's rank .*?): (.*)$/s) ?? [];
  return own ? [`${format.capitalized(ours)}: `, h("code", { class: "own" }, own)] : [format.sentence(text)];
}

function tiles(job) {
  const { summary, progress } = job;
  const [pace, kind] = [format.pace(summary), format.mainKind(job.spec)];
  const initial = summary.initial_scores[kind.name];
  const tile = (title, value, detail) =>
    h("div", { class: "card" }, h("dt", {}, title), h("dd", {}, value), h("dd", { class: "hint" }, detail));
  const left =
    job.state === "running" &&
    !job.stopping &&
    progress.eta_s != null &&
    ` ${format.duration(Math.round(progress.eta_s))} left`;
  const waiting =
    job.spec.cluster.workers > 1 &&
    pace.step_ms &&
    `the slowest worker waits for the network in ${format.percent(Math.max(1 - pace.busy_ms / pace.step_ms, 0))} of it`;
  return h(
    "dl",
    { class: "tiles" },
    tile(
      "Step",
      progress.total_steps
        ? `${format.count(progress.step)} of ${format.count(progress.total_steps)}`
        : format.count(progress.step || null),
      progress.total_steps && [progressBar(job), left],
    ),
    tile(
      kind.heading,
      format.score(kind, summary),
      [
        initial != null && `${format.scoreSpelling(kind)(initial)} before the first step`,
        summary.loss != null && `training loss ${format.number(summary.loss)}`,
      ]
        .filter(Boolean)
        .join("; "),
    ),
    isAlone(job)
      ? tile("Ratio of all bytes", "–", "nothing to exchange")
      : [
          tile("Ratio of all bytes", format.ratio(summary.overall_ratio), format.stepsRatio(summary)),
          tile(
            "Sent by each worker",
            format.bytes(format.allBytes(summary)),
            [
              summary.bytes_sent != null && `${format.bytes(summary.bytes_sent)} in the steps`,
              summary.dense_bytes != null && `dense: ${format.bytes(summary.dense_bytes)}`,
            ]
              .filter(Boolean)
              .join("; "),
          ),
        ],
    tile(summary.steady ? "Steady step time" : "Step time", format.milliseconds(pace.step_ms), waiting),
    summary.tokens_per_s != null &&
      tile("Tokens a second", format.count(Math.round(summary.tokens_per_s)), "by all workers"),
  );
}

function links(job, models) {
  const link = (title, href, more) => h("a", { class: "button", href, ...more }, title);
  const [path, kind] = [jobPath(job.id), format.mainKind(job.spec)];
  const model = `${path}/model?format=${job.spec.task === "language" ? "zip" : "safetensors"}`;
  function download({ which, step, score }) {
    const scored = score == null ? "not scored" : `${kind.title} ${format.scoreSpelling(kind)(score)}`;
    const title = `Download the ${which === "best" ? "best " : ""}model`;
    return link(`${title} (step ${format.count(step)}, ${scored})`, `${model}&which=${which}`);
  }
  const ray = document.querySelector("#cluster").dataset.rayAddress;
  return h(
    "div",
    { class: "row" },
    models.map(download),
    job.progress.step > 0 && link("Download metrics as CSV", `${path}/metrics?format=csv`),
    job.comparison_id && link("Its comparison", `#/comparisons/${job.comparison_id}`),
    ray && link("Ray's dashboard", `${ray}/#/jobs`, { target: "_blank", rel: "noreferrer" }),
  );
}
