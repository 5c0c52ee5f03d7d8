// The validator's own words, as a person would say them.
const PLAINER = [
  [/^Input should be a valid integer.*/, "Enter a whole number"],
  [/^Input should be a (valid|finite) number[^;]*/, "Enter a number"],
  [/^Input should be greater than or equal to/, "It must be at least"],
  [/^Input should be less than or equal to/, "It must be at most"],
  [/^Input should be greater than/, "It must be more than"],
  [/^Input should be less than/, "It must be less than"],
  [/^Input should be a valid dictionary|^expected a mapping.*/, 'Enter JSON, such as {"name": 1}'],
  [/^Input should be a valid list/, "Enter a list in JSON, such as [{…}]"],
  [/^Input should be a valid.*/, "That is not a value that fits here"],
  [/^Input should be/, "It must be"],
  [/^(String|List|Dictionary) should have/, "It must have"],
  [/^String should match pattern.*/, "It has characters that are not allowed here"],
  [/ after validation/, ""],
];
const plainer = (message) => PLAINER.reduce((text, [from, to]) => text.replace(from, to), message);

// A status of 0 means that no answer came.
export class Refusal extends Error {
  constructor(status, detail) {
    if (Array.isArray(detail)) detail = detail.map((problem) => ({ ...problem, msg: plainer(problem.msg) }));
    super(Array.isArray(detail) ? detail.map((problem) => problem.msg).join("; ") : detail);
    Object.assign(this, { status, detail });
  }
}

// Addresses are relative, so that the service can sit under a proxy's path.
export async function answerTo(path, options = {}) {
  let response, isJson, body;
  try {
    response = await fetch(path, options);
    isJson = response.headers.get("content-type")?.includes("json");
    body = isJson && response.status !== 204 ? await response.json() : await response.text();
  } catch {
    throw new Refusal(0, "the service does not answer");
  }
  if (response.ok || (path === "healthz" && isJson)) return { body, headers: response.headers };
  if (response.status === 401) dispatchEvent(new Event("signed-out"));
  const unexplained = `something went wrong in the service (error ${response.status}), and its log says more`;
  throw new Refusal(response.status, body.detail ?? unexplained);
}

export const request = async (path, options) => (await answerTo(path, options)).body;

export function post(path, body, headers = {}) {
  const json = { "Content-Type": "application/json", ...headers };
  return request(path, { method: "POST", headers: json, body: JSON.stringify(body ?? {}) });
}

// Runs `refresh` now and then until `signal` ends it, and goes on while the service is away.
// Returns a function that makes it run at once.
export function poll(signal, refresh, onRefusal, intervalMs = 1500) {
  let timer, running, again;
  async function tick() {
    clearTimeout(timer);
    if (signal.aborted || (again = running)) return;
    running = true;
    try {
      if (!document.hidden || timer === undefined) await refresh();
    } catch (error) {
      if (!(error instanceof Refusal)) reportError(error);
      else if (error.status && error.status < 500) return onRefusal(error);
      else dispatchEvent(new CustomEvent("service-away", { detail: error.message }));
    } finally {
      running = false;
    }
    timer = setTimeout(tick, again ? 0 : intervalMs);
  }
  tick();
  return tick;
}

export const jobPath = (id) => `v1/jobs/${encodeURIComponent(id)}`;
export const isActive = (job) => ["queued", "starting", "running"].includes(job.state);

export async function metricsOf(id, points = 400) {
  return (await request(`${jobPath(id)}/metrics?points=${points}`)).items;
}

// For what may have been deleted meanwhile.
export function orNull(error) {
  if (error.status !== 404) throw error;
  return null;
}
