export class Refusal extends Error {
  constructor(status, detail) {
    super(Array.isArray(detail) ? detail.map((problem) => problem.msg).join("; ") : detail);
    Object.assign(this, { status, detail });
  }
}

// Addresses are relative, so that the service can sit under a proxy's path.
export async function answerTo(path, options = {}) {
  const response = await fetch(path, options);
  const isJson = response.headers.get("content-type")?.includes("json");
  const body = isJson && response.status !== 204 ? await response.json() : await response.text();
  if (response.ok || (path === "healthz" && isJson)) return { body, headers: response.headers };
  if (response.status === 401) dispatchEvent(new Event("signed-out"));
  throw new Refusal(response.status, body.detail ?? `the service answered ${response.status}`);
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
      if (error instanceof Refusal && error.status < 500) return onRefusal(error);
      if (error instanceof Refusal || /fetch|network|load failed/i.test(error.message)) {
        dispatchEvent(new CustomEvent("service-away", { detail: error instanceof Refusal && error.message }));
      } else reportError(error);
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
