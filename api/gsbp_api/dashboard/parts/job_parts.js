// What several pages show of a job.
import { isActive, jobPath, post } from "../api.js";
import { alarm, h, patch } from "../dom.js";
import * as format from "../format.js";

export const badge = ({ state, stopping }) =>
  h("span", { class: `state ${state}` }, stopping ? "stopping" : state);
// A comparison that has ended is not always complete.
export function comparisonBadge({ state, runs_stopped, runs_failed, runs_deleted }) {
  if (state === "running" || runs_stopped) return badge({ state: state === "running" ? state : "stopped" });
  const text = runs_deleted ? "incomplete" : runs_failed && `${runs_failed} failed`;
  return text ? h("span", { class: "state warn" }, text) : badge({ state });
}
export const jobLink = (id, text) => h("a", { href: `#/jobs/${id}` }, text);

export const isElastic = ({ min_workers, workers }) => (min_workers ?? workers) < workers;

export const workOf = ({ script, model, data }) => script?.path ?? `${model.name} · ${data.name}`;

export function describe(spec) {
  const { compression, cluster } = spec;
  const workers = isElastic(cluster) ? `${cluster.min_workers} to ${cluster.workers}` : cluster.workers;
  const every = compression.every > 1 ? compression.every : undefined;
  const settings = Object.entries({ every, delay: compression.delay || undefined, ...compression.options })
    .filter(([, value]) => value !== undefined)
    .map(([name, value]) => `${name} ${value}`);
  const share = (cluster.gpus_per_worker ?? 1) < 1 ? ` with ${cluster.gpus_per_worker} GPU each` : "";
  return `${compression.method}${settings.length ? ` (${settings.join(", ")})` : ""} · ${workOf(spec)} · ${workers} ${cluster.use_gpu ? "GPU" : "CPU"} worker${cluster.workers > 1 ? "s" : ""}${share}`;
}

export function progressBar({ progress }) {
  if (!progress.total_steps) return progress.step ? `Step ${format.count(progress.step)}` : "–";
  const label = `Step ${format.count(progress.step)} of ${format.count(progress.total_steps)}`;
  return h("progress", {
    value: progress.step,
    max: progress.total_steps,
    title: label,
    "aria-label": label,
  });
}

// A button that runs `act`, and shows in `messages` why the service refused, if it does.
export function action(title, act, messages, refresh, properties = {}) {
  async function onclick(event) {
    if (event.detail > 1) return; // a double click asks once
    try {
      await act();
      patch(messages);
    } catch (error) {
      alarm(messages, `${title} did not work: ${format.sentence(error.message)}`);
    }
    refresh();
  }
  return h("button", { type: "button", onclick, ...properties }, title);
}

export async function forceStop(path) {
  if (confirm("Stop by force? All training since the last checkpoint is thrown away."))
    await post(`${path}/stop?force=true`);
}

export function jobActions(job, messages, refresh) {
  const [path, button] = [jobPath(job.id), (title, act, more) => action(title, act, messages, refresh, more)];
  const ask = (title, verb, more) => button(title, () => post(`${path}/${verb}`), more);
  return [
    isActive(job)
      ? ask("Stop", "stop", { disabled: job.stopping })
      : job.state !== "succeeded" && ask("Resume", "resume"),
    h("a", { class: "button", href: `#/new?from=${job.id}` }, "Clone"),
    job.stopping && button("Force stop", () => forceStop(path)),
  ];
}
