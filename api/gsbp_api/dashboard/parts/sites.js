// How another machine joins a job, and the sites that have.
import { isActive, request } from "../api.js";
import { card, h, patch, table } from "../dom.js";
import * as format from "../format.js";
import { action } from "./job_parts.js";

const FIGURES = ["Step", "Loss", "Batch", "Round trip", "Link", "Share of the samples", "Absences"];
const COLUMNS = ["Site", "State", ...FIGURES.map((title) => [title, "figure"]), ""];

export function siteList(path, messages) {
  const element = h("div", { id: "sites", class: "stack" });

  function draw(job, hub, refresh) {
    element.hidden = !hub;
    if (!hub) return;
    const nameOf = ({ site, name, address, process }) => {
      const isShared = process && hub.sites.some((other) => other.name === name && other.site !== site);
      return `${site}: ${name}${isShared ? ` at ${address}, process ${process}` : ""}`;
    };
    const remove = (site) =>
      confirm(`Remove site ${nameOf(site)} from this run?`) &&
      request(`${path}/sites/${site.site}`, { method: "DELETE" });
    const row = (site) => ({
      key: site.site,
      cells: [
        `${nameOf(site)}${site.is_host ? " (the job's own)" : ""}`,
        [
          isActive(job) || ["removed", "refused"].includes(site.state) ? site.state : "ended",
          site.reason && h("p", { class: "hint" }, format.sentence(site.reason)),
        ],
        format.milliseconds(site.step_ms),
        site.loss?.toPrecision(4) ?? "–",
        format.count(site.batch),
        format.milliseconds(site.ping_ms),
        site.link_mbit_s ? `over ${format.count(Math.floor(site.link_mbit_s))} Mbit/s` : "–",
        format.percent(site.share),
        format.count(site.absences),
        isActive(job) &&
          !site.is_host &&
          ["waiting", "catching up", "training", "absent"].includes(site.state) &&
          action("Remove", () => remove(site), messages, refresh),
      ],
    });
    const waits =
      hub.state === "waiting" ? `Training starts once ${job.spec.sites.min} sites are here. ` : "";
    const command = `gsbp join ${job.join_code}${whatToName(job.spec)}`;
    patch(
      element,
      isActive(job) &&
        job.join_code &&
        card(
          "Sites",
          `${waits}Run this on another machine to add it. Whoever has the code can take part and gets the weights.`,
          h("pre", { id: "join-command", tabindex: 0 }, command),
          h("div", {}, h("button", { type: "button", onclick: copyCommand }, "Copy the command")),
        ),
      hub.sites.length > 0 && table(COLUMNS, hub.sites.map(row)),
    );
  }
  return { element, draw };
}

export function waitingForSites({ spec }, hub) {
  const here = hub?.sites.filter((site) => site.state === "waiting").length;
  return hub?.state === "waiting" && here > 0 && `It waits for sites: ${here} of ${spec.sites.min} are here`;
}

const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

function whatToName({ script, data }) {
  if (!script) return data.path ? " --data PATH" : "";
  return ` --script PATH${script.args.length ? ` -- ${script.args.map(quoted).join(" ")}` : ""}`;
}

// By a selection, since a page that is served without TLS has no navigator.clipboard.
function copyCommand({ target }) {
  getSelection().selectAllChildren(document.getElementById("join-command"));
  if (document.execCommand("copy")) target.textContent = "Copied";
}
