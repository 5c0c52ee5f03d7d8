// Chooses the page from the address, and keeps the header true.
import { poll, request } from "./api.js";
import { empty, h, note, patch } from "./dom.js";
import { capitalized, sentence } from "./format.js";
import { comparisonPage } from "./pages/comparison.js";
import { comparisonsPage } from "./pages/comparisons.js";
import { jobPage } from "./pages/job.js";
import { jobsPage } from "./pages/jobs.js";
import { newPage } from "./pages/new.js";
import { overlayPage } from "./pages/overlay.js";
import { signInPage } from "./pages/sign_in.js";

const PAGES = {
  jobs: jobsPage,
  "jobs/ID": jobPage,
  overlay: overlayPage,
  new: newPage,
  comparisons: comparisonsPage,
  "comparisons/ID": comparisonPage,
};
const main = document.querySelector("main");
const trouble = document.querySelector("#trouble");
let leaving = new AbortController();

function show(page) {
  const [path, search] = location.hash.replace(/^#\/?/, "").split("?");
  const [section, id] = (path || "jobs").split("/");
  const [root, query] = [h("div"), new URLSearchParams(search)];
  leaving.abort();
  const { signal } = (leaving = new AbortController());
  const back = h("p", {}, h("a", { href: "#/jobs" }, "Back to the jobs"));
  const fail = (error) =>
    root.replaceChildren(empty("This page cannot be shown", h("p", {}, capitalized(error.message)), back));
  main.replaceChildren(root);
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#/${section}` ? "page" : null;
  }
  (page ?? PAGES[id ? `${section}/ID` : section] ?? (() => fail(new Error("There is no such address"))))({
    root,
    id,
    query,
    signal,
    setTitle: (title) => signal.aborted || (document.title = `${title} · gsbp-ray`),
    keepFresh: (refresh, intervalMs) => poll(signal, refresh, fail, intervalMs),
    // Keeps a setting in the address, so that the view can be shared.
    remember(name, value) {
      value ? query.set(name, value) : query.delete(name);
      history.replaceState(null, "", `#/${path || "jobs"}${query.size ? "?" : ""}${query}`);
    },
  });
}

function applyTheme() {
  const usual = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const theme = (document.documentElement.dataset.theme = localStorage.getItem("theme") ?? usual);
  const other = theme === "dark" ? "light" : "dark";
  const button = document.querySelector("#theme");
  button.textContent = other === "dark" ? "Dark theme" : "Light theme";
  button.onclick = () => {
    localStorage.setItem("theme", other);
    applyTheme();
    dispatchEvent(new Event("theme"));
  };
}

async function showHealth() {
  const { reason, resources, ray_address } = await request("healthz");
  const amounts = Object.entries(resources ?? {}).filter(([, amount]) => amount);
  const cluster = document.querySelector("#cluster");
  cluster.dataset.rayAddress = ray_address;
  cluster.textContent = amounts.map(([name, amount]) => `${amount} ${name}`).join(", ");
  patch(trouble, reason && note("warn", `The service is in trouble: ${sentence(reason)}`));
}

async function offerSignOut() {
  const button = document.querySelector("#sign-out");
  button.hidden = !(await request("dashboard/choices")).needs_token;
  button.onclick = async () => {
    await request("dashboard/session", { method: "DELETE" });
    sessionStorage.clear();
    location.reload();
  };
}

addEventListener("hashchange", () => {
  show();
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
});
addEventListener("signed-out", () => {
  document.querySelector("#sign-out").hidden = true;
  if (!document.querySelector("#token")) show(signInPage);
});
addEventListener("service-away", ({ detail }) => {
  patch(trouble, note("bad", capitalized(detail), " Trying again…"));
});
applyTheme();
poll(new AbortController().signal, showHealth, reportError, 4000);
offerSignOut().catch(() => {}); // the page itself says why
show();
