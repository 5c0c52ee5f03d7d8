import { orNull, request } from "../api.js";
import { card, h, patch, table } from "../dom.js";
import * as format from "../format.js";

const MOST_SHOWN = 50;

export function scriptFiles(path) {
  const element = h("div", { id: "files" });

  async function load() {
    const items = (await request(`${path}/files`).catch(orNull))?.items ?? [];
    const row = (file) => ({
      key: file.path,
      cells: [
        h("a", { href: `${path}/files/${encodeURIComponent(file.path)}` }, file.path),
        format.bytes(file.size),
      ],
    });
    const rest = items.length > MOST_SHOWN && `These are the first ${MOST_SHOWN} of ${items.length}. `;
    const all = h("a", { href: `${path}/files?format=zip` }, "Download all as a zip");
    const columns = [
      ["File", "name"],
      ["Size", "figure"],
    ];
    const list = table(columns, items.slice(0, MOST_SHOWN).map(row));
    patch(element, items.length > 0 && card("The script's files", [rest, all, "."], list));
  }

  return { element, load };
}
