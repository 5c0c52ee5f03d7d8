import { request } from "../api.js";
import { empty, h, loading, patch, table } from "../dom.js";
import * as format from "../format.js";
import { comparisonBadge } from "../parts/job_parts.js";

export function comparisonsPage({ root, query, setTitle, keepFresh }) {
  const list = h("div", { class: "stack" }, loading());
  const create = () => h("a", { class: "button primary", href: "#/new?compare=1" }, "New comparison");
  const row = (head) => ({
    key: head.id,
    cells: [
      [
        h("a", { href: `#/comparisons/${head.id}` }, head.name),
        h("p", { class: "hint" }, head.verdict.split(/(?<=\.) /)[0]),
      ],
      comparisonBadge(head),
      `${head.runs_ended - head.runs_stopped - head.runs_failed - head.runs_deleted} of ${head.runs}`,
      format.moment(head.created_at),
    ],
  });
  setTitle("Comparisons");
  root.append(h("div", { class: "row" }, h("h1", { class: "grows" }, "Comparisons"), create()), list);
  keepFresh(async () => {
    const { items, next } = await request(`v1/comparisons?${query}`);
    const purpose =
      "A comparison runs your job with and without compression, and says whether it pays on your network.";
    if (!items.length) return patch(list, empty("No comparisons yet", h("p", {}, purpose), create()));
    const columns = [
      ["Comparison", "name"],
      "State",
      ["Runs finished", "figure"],
      ["Submitted", "tight wide"],
    ];
    patch(
      list,
      table(columns, items.map(row)),
      next && h("a", { class: "button", href: `#/comparisons?cursor=${next}` }, "Older"),
    );
  });
}
