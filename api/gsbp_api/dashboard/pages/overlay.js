import { isActive, jobPath, orNull, request } from "../api.js";
import { empty, h, loading, note, patch, table } from "../dom.js";
import * as format from "../format.js";
import { curves } from "../parts/curves.js";
import { badge, jobLink } from "../parts/job_parts.js";
import { flatten } from "../parts/spec_text.js";

export function overlayPage(page) {
  const ids = [...new Set(page.query.get("jobs")?.split(",").filter(Boolean))];
  const differences = h("div", { class: "stack" }, loading());
  let charts;
  page.setTitle("Overlay");
  if (!ids.length)
    return page.root.append(empty("No jobs are chosen", h("p", {}, "Tick some in the list of jobs.")));
  const title = h("h1", {}, "Overlay");
  page.root.append(title, differences);
  page.keepFresh(async () => {
    const found = await Promise.all(ids.map((id) => request(jobPath(id)).catch(orNull)));
    const [jobs, gone] = [found.filter(Boolean), ids.filter((_, index) => !found[index])];
    const missing = gone.length > 0 && note("warn", `Deleted, and so not shown: ${gone.join(", ")}.`);
    title.textContent = `${jobs.length} job${jobs.length === 1 ? "" : "s"} overlaid`;
    if (charts) charts.element.hidden = !jobs.length;
    if (!jobs.length) return patch(differences, missing);
    const label = (job) =>
      jobs.some((o) => o !== job && o.name === job.name) ? `${job.name} (${job.id.slice(-6)})` : job.name;
    patch(
      differences,
      missing,
      table(
        ["Results, and where the specs differ", ...jobs.map((job) => [jobLink(job.id, label(job)), "name"])],
        rows(jobs),
      ),
    );
    if (!charts) page.root.append((charts = curves(page, mainKinds(jobs))).element);
    await charts.draw(jobs.map((job) => ({ label: label(job), id: job.id, isActive: isActive(job) })));
  });
}

// Scripts' scores share a name, whatever each calls its own.
function mainKinds(jobs) {
  const kinds = jobs.map((job) => format.mainKind(job.spec));
  const named = (name) => [...new Set(kinds.filter((k) => k.name === name).map((k) => k.heading))];
  return [...new Map(kinds.map((k) => [k.name, { ...k, heading: named(k.name).join(" or ") }])).values()];
}

function rows(jobs) {
  const specs = jobs.map((job) => flatten(job.spec));
  const spell = (value) => (value == null ? "–" : typeof value === "string" ? value : JSON.stringify(value));
  const spelled = (path) => specs.map((spec) => spell(spec[path]));
  const paths = [...new Set(specs.flatMap(Object.keys))].sort();
  const differing = paths.filter((path) => path !== "name" && new Set(spelled(path)).size > 1);
  return [
    ["State", ...jobs.map((job) => badge(job))],
    ...mainKinds(jobs).map((kind) => [kind.heading, ...jobs.map((job) => format.score(kind, job.summary))]),
    ["Ratio of all bytes", ...jobs.map((job) => format.ratio(job.summary.overall_ratio))],
    ["Ratio of the steps alone", ...jobs.map((job) => format.ratio(job.summary.compression_ratio))],
    ["Step time", ...jobs.map((job) => format.milliseconds(format.pace(job.summary).step_ms))],
    ...differing.map((path) => [h("code", {}, path), ...spelled(path)]),
  ].map((cells) => ({ cells }));
}
