import { request } from "../api.js";
import { empty, h, loading, patch, table } from "../dom.js";
import * as format from "../format.js";
import { badge, describe, jobActions, jobLink, progressBar } from "../parts/job_parts.js";

const STATES = ["queued", "starting", "running", "succeeded", "failed", "stopped"];
const unseen = (text) => h("span", { class: "unseen" }, text);

export function jobsPage({ root, query, remember, setTitle, keepFresh }) {
  const [list, messages, ticked] = [h("div", { class: "stack" }, loading()), h("div"), new Set()];
  const filter = (name) => (event) => {
    remember(name, event.target.value);
    remember("cursor", null);
    refresh();
  };
  const search = h("input", {
    type: "search",
    placeholder: "Search names, ids or scripts",
    "aria-label": "Search names",
    maxlength: 200,
    value: query.get("name"),
    oninput: filter("name"),
  });
  const option = (state) => h("option", { selected: state === query.get("state") }, state);
  const states = h(
    "select",
    { "aria-label": "State", onchange: filter("state") },
    h("option", { value: "" }, "All states"),
    STATES.map(option),
  );
  const overlay = h("button", {
    type: "button",
    onclick: () => (location.hash = `#/overlay?jobs=${[...ticked]}`),
  });
  const newJob = () => h("a", { class: "button primary", href: "#/new" }, "New job");

  function showTicks() {
    overlay.disabled = ticked.size < 2;
    overlay.textContent = overlay.disabled ? "Tick jobs to overlay them" : `Overlay ${ticked.size} jobs`;
  }

  function row(job) {
    const tick = (event) => {
      event.target.checked ? ticked.add(job.id) : ticked.delete(job.id);
      showTicks();
    };
    const kind = format.mainKind(job.spec);
    const why = job.state !== "stopped" && job.reason;
    const cells = [
      h("input", {
        type: "checkbox",
        "aria-label": `Overlay ${job.name}`,
        checked: ticked.has(job.id),
        onchange: tick,
      }),
      [jobLink(job.id, job.name), h("p", { class: "hint" }, why || describe(job.spec))],
      badge(job),
      progressBar(job),
      format.duration(job.state === "running" ? Math.round(job.progress.eta_s) || null : null),
      [format.score(kind, job.summary), h("p", { class: "hint" }, kind.title)],
      [format.ratio(job.summary.overall_ratio), h("p", { class: "hint" }, format.stepsRatio(job.summary))],
      format.moment(job.created_at),
      h("div", { class: "row" }, jobActions(job, messages, refresh)),
    ];
    return { key: job.id, cells };
  }

  function pageLink(title, cursor) {
    const other = new URLSearchParams(query);
    cursor ? other.set("cursor", cursor) : other.delete("cursor");
    return h("a", { class: "button", href: `#/jobs?${other}` }, title);
  }

  setTitle("Jobs");
  showTicks();
  root.append(
    h("div", { class: "row" }, h("h1", { class: "grows" }, "Jobs"), search, states, overlay, newJob()),
    messages,
    list,
  );
  const refresh = keepFresh(async () => {
    sessionStorage.setItem("list", `#/jobs?${query}`); // to come back to, after a deletion
    const { items, next } = await request(`v1/jobs?${query}`);
    if (!items.length && query.size)
      return patch(list, empty("No job matches", h("p", {}, h("a", { href: "#/jobs" }, "Show all jobs"))));
    if (!items.length)
      return patch(
        list,
        empty(
          "No jobs yet",
          h("p", {}, "The first preset needs no data, and takes about a minute."),
          newJob(),
        ),
      );
    const columns = [
      [unseen("Overlay")],
      ["Job", "name"],
      "State",
      ["Progress", "wide"],
      ["Time left", "figure wide"],
      ["Score", "figure"],
      ["Ratio of all bytes", "figure"],
      ["Submitted", "tight wide"],
      [unseen("Actions"), "wide"],
    ];
    const pages = h(
      "div",
      { class: "row" },
      query.has("cursor") && pageLink("Newest"),
      next && pageLink("Older", next),
    );
    patch(list, table(columns, items.map(row)), pages);
  });
}
