// How another machine joins a job, and the sites that have.
import { isActive, request } from "../api.js";
import { card, h, patch, table } from "../dom.js";
import * as format from "../format.js";
import { action } from "./job_parts.js";

const FIGURES = ["Step", "Batch", "Round trip", "Link", "Share of the samples", "Absences"];
const COLUMNS = ["Site", "State", ...FIGURES.map((title) => [title, "figure"]), ""];

export function siteList(path, messages) {
  const element = h("div", { id: "sites", class: "stack" });

  async function load(job, refresh) {
    element.hidden = !job.spec.sites;
    if (!job.spec.sites) return;
    const hub = await request(`${path}/sites`);
    const remove = ({ site, name }) =>
      confirm(`Remove ${name} from this run?`) && request(`${path}/sites/${site}`, { method: "DELETE" });
    const row = (site) => ({
      key: site.site,
      cells: [
        `${site.site}: ${site.name}${site.is_host ? " (the job's own)" : ""}`,
        [
          isActive(job) ? site.state : "ended",
          site.reason && h("p", { class: "hint" }, format.sentence(site.reason)),
        ],
        format.milliseconds(site.step_ms),
        format.count(site.batch),
        format.milliseconds(site.ping_ms),
        site.link_mbit_s ? `${format.count(Math.round(site.link_mbit_s))} Mbit/s` : "–",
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
    const command = `gsbp join ${job.join_code}${job.spec.data.path ? " --data PATH" : ""}`;
    patch(
      element,
      isActive(job) &&
        job.join_code &&
        card(
          "Sites",
          `${waits}Run this on another machine to add it. Whoever has the code can take part and gets the weights.`,
          h("pre", { id: "join-command", tabindex: 0 }, command),
        ),
      hub.sites.length > 0 && table(COLUMNS, hub.sites.map(row)),
    );
  }
  return { element, load };
}
