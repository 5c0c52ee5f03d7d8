// What a job reads of its data, and what it leaves out.
import { request } from "../api.js";
import { card, h, note, patch, table } from "../dom.js";
import * as format from "../format.js";
import { withLabels } from "./spec_fields.js";

export function dataReport(jobPath) {
  const element = h("div", { id: "data" });
  let shown;

  // The job looks at its data anew whenever its workers start.
  async function load({ state, notice, progress, finished_at }) {
    const version = JSON.stringify([state, notice, progress.total_steps, finished_at]);
    if (version === shown || !progress.total_steps) return;
    try {
      patch(element, draw(await request(`${jobPath}/data`)));
    } catch (error) {
      if (error.status !== 404) throw error;
      patch(element, h("span")); // a run of the first release has none
    }
    shown = version;
  }
  return { element, load };
}

function draw({ task, description, classes, train, validation, left_out, warnings, example }) {
  const leftOut = ({ reason, count, examples }) =>
    note(
      "warn",
      h("strong", {}, `${format.count(count)} left out`),
      `, as ${reason}: ${examples.join(", ")}${count > examples.length ? ", …" : ""}`,
    );
  const counts = (name) => ({
    cells: [name, ...[train, validation].map((split) => format.count(split.per_class[name]))],
  });
  const columns = [
    task === "detection" ? "Objects of" : "Images of",
    ["Training", "figure"],
    ["Validation", "figure"],
  ];
  return card(
    "Data",
    `${description}.${left_out.length ? "" : " Nothing is left out."}`,
    h(
      "div",
      { class: "stack" },
      left_out.map(leftOut),
      warnings.map((text) => note("warn", withLabels(text))),
      example.length > 0 &&
        h(
          "details",
          {},
          h("summary", {}, "An example, with what is scored marked"),
          h(
            "pre",
            {},
            example.map(({ text, scored }) => (scored ? h("mark", {}, text) : text)),
          ),
        ),
      train.per_class &&
        h("details", {}, h("summary", {}, "Each class"), table(columns, classes.map(counts))),
    ),
  );
}
