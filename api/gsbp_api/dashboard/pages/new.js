// The form for a job, or with ?compare=1 for a comparison. ?from=ID starts from a job's spec,
// and ?comparison=ID from a comparison's.
import { post, request } from "../api.js";
import { alarm, bringIntoView, card, h, loading, note, patch } from "../dom.js";
import { capitalized } from "../format.js";
import { field } from "../parts/field.js";
import { COMPARISON_FIELDS, PRESETS, SECTIONS, withLabels } from "../parts/spec_fields.js";
import { asCurl, asYaml, flatten, nest } from "../parts/spec_text.js";

const COMPARED = { methods: ["gsbp"], ratios: [100], seeds: [0, 1, 2] };

export function newPage({ root, query, setTitle, keepFresh }) {
  const compares = query.has("compare");
  const title = compares ? "New comparison" : "New job";
  let form;
  setTitle(title);
  root.append(loading());
  keepFresh(async () => {
    if (form) return;
    const choices = await request("dashboard/choices");
    const cloned = (route, name) =>
      query.has(name) && request(`dashboard/${route}/${encodeURIComponent(query.get(name))}`);
    const asked = await cloned("clone-comparison", "comparison");
    const source = asked ? asked.spec : await cloned("clone", "from");
    form = specForm(choices, compares, `draft ${query}`);
    // A preset would replace what was cloned.
    root.replaceChildren(h("h1", {}, title), form.restored, ...(source ? [] : [form.presets]), form.element);
    form.open(source || Object.values(PRESETS)[0], asked || {});
  });
}

// What was typed is kept under `draftKey`, for as long as the tab is open.
function specForm(choices, compares, draftKey) {
  const [route, defaults] = [compares ? "v1/comparisons" : "v1/jobs", flatten(choices.defaults)];
  const [specFields, comparisonFields] = [[], []];
  const named = (path) => [...specFields, ...comparisonFields].find((f) => f.path === path);
  const group = (descriptions, into, usual) => {
    const made = descriptions.map((description) => field(description, usual[description[0]], choices));
    into.push(...made);
    return h(
      "div",
      { class: "fields" },
      made.map(({ element }) => element),
    );
  };
  const fieldset = (title, ...content) => h("fieldset", { class: "card" }, h("legend", {}, title), content);
  const sections = SECTIONS.map(({ title, main, more }) => {
    const shown = group(main, specFields, defaults);
    const rest = h(
      "details",
      {},
      h("summary", {}, `More ${title.toLowerCase()} settings`),
      group(more, specFields, defaults),
    );
    return fieldset(title, shown, rest);
  });
  if (compares) {
    sections.find((section) => section.firstChild.textContent === "Compression").hidden = true;
    named("training.seed").element.hidden = true; // the comparison's own seeds take its place
    sections.unshift(fieldset("What to compare", group(COMPARISON_FIELDS, comparisonFields, COMPARED)));
  }
  const [yaml, curl, messages] = [
    h("pre", { id: "yaml" }),
    h("pre", { id: "curl" }),
    h("div", { class: "stack" }),
  ];
  const submit = h("button", { class: "primary" }, compares ? "Start the comparison" : "Start the job");
  // The rate and the optimizer that the form was filled with, until a rate is typed.
  let key, inherited;
  const restored = h("div");
  let typed = new Set(); // the fields that a preset leaves alone

  const values = (fields) =>
    Object.fromEntries(fields.map((f) => [f.path, f.read()]).filter(([, v]) => v !== undefined));
  const spec = () => nest(values(specFields));
  const body = () => (compares ? { spec: spec(), ...COMPARED, ...values(comparisonFields) } : spec());

  function changed() {
    key = crypto.getRandomValues(new Uint32Array(4)).join("-"); // a second click makes no second job
    yaml.textContent = asYaml(body());
    curl.textContent = asCurl(route, body(), choices.needs_token);
  }

  function edited({ target } = {}) {
    const [optimizer, rate] = [named("optimizer.name"), named("optimizer.lr")];
    if (target) target.value ? typed.add(target.id) : typed.delete(target.id);
    if (target?.id === "script.path" && !typed.has("name"))
      named("name").type(target.value.split("/").at(-1).slice(0, 200));
    if (target === rate.input) inherited = null;
    if (target === optimizer.input && inherited) {
      const usual = named("data.name").read() === "text" ? "adamw" : "sgd";
      rate.type((optimizer.read() ?? usual) === inherited.name ? inherited.text : "");
    }
    const texts = [...specFields, ...comparisonFields].map((f) => [f.path, f.input.value]);
    sessionStorage.setItem(draftKey, JSON.stringify({ texts, inherited, typed: [...typed] }));
    changed();
  }

  function complain(error) {
    const fields = [...comparisonFields, ...specFields];
    const unplaced = error && !Array.isArray(error.detail) ? [error.message] : [];
    fields.forEach((f) => f.complain(null));
    for (const { loc, msg } of Array.isArray(error?.detail) ? error.detail : []) {
      const place = loc.filter((part) => part !== "body" && part !== "spec").join(".");
      const found = fields.find(
        (f) => `${place}.`.startsWith(`${f.path}.`) && !f.element.closest("[hidden]"),
      );
      const text = withLabels(
        found || !place.includes(".") ? msg : `${place}: ${msg}`,
        (label) => `“${label}”`,
      );
      found ? found.complain(capitalized(text)) : unplaced.push(text);
    }
    alarm(messages, ...unplaced.map(capitalized));
    const first = fields.find((f) => f.input.ariaInvalid);
    if (first) bringIntoView(first.input);
  }

  async function onsubmit(event) {
    event.preventDefault();
    const msg = "give this address to let other machines join, or empty the other fields on sites";
    if (spec().sites && !spec().sites.listen) return complain({ detail: [{ loc: ["sites", "listen"], msg }] });
    try {
      const made = await post(route, body(), { "Idempotency-Key": key });
      sessionStorage.removeItem(draftKey);
      location.hash = `#/${compares ? "comparisons" : "jobs"}/${made.id}`;
    } catch (error) {
      complain(error);
    }
  }

  // `given` holds no defaults. The fields in `kept` stay as they are.
  function fill(given, kept = new Set()) {
    const flat = flatten(given);
    const write = (path, value) => kept.has(path) || named(path).write(value);
    specFields.forEach(({ path }) => write(path, flat[path]));
    const name = flat["optimizer.name"] ?? (flat["data.name"] === "text" ? "adamw" : "sgd");
    inherited = kept.has("optimizer.lr") ? null : { name, text: named("optimizer.lr").input.value };
    if (compares) {
      const { "training.seed": seed, "compression.method": method, "compression.ratio": ratio } = flat;
      write("seeds", seed && [0, 1, 2].map((more) => (seed + more) % 2 ** 32));
      named("training.seed").type("");
      if (method !== "dense") write("methods", method && [method]);
      if (method !== "dense") write("ratios", ratio && [ratio]);
    }
    complain(null);
    changed();
  }

  function open(given, asked) {
    comparisonFields.forEach((f) => f.type(""));
    fill(given);
    for (const f of comparisonFields) if ([asked[f.path] ?? []].flat().length) f.write(asked[f.path]);
    changed();
    const draft = JSON.parse(sessionStorage.getItem(draftKey));
    if (!draft) return patch(restored);
    function discard() {
      sessionStorage.removeItem(draftKey);
      typed = new Set();
      open(given, asked);
    }
    const button = h("button", { type: "button", onclick: discard }, "Discard them");
    patch(restored, note("warn", "The form has the edits that you made earlier. ", button));
    draft.texts.forEach(([path, text]) => named(path)?.type(text));
    [inherited, typed] = [draft.inherited, new Set(draft.typed)];
    changed();
  }

  function startFrom(given) {
    fill(given, typed);
    edited();
  }

  const preset = ([title, given]) => h("button", { type: "button", onclick: () => startFrom(given) }, title);
  const aside = h(
    "aside",
    { class: "stack" },
    submit,
    messages,
    card("As YAML", "Fields that are left out keep their defaults.", yaml),
    card("As a command", null, curl),
  );
  return {
    open,
    restored,
    presets: h(
      "div",
      { class: "row" },
      h("span", { class: "hint" }, "Start from"),
      Object.entries(PRESETS).map(preset),
    ),
    element: h(
      "form",
      { class: "form", onsubmit, oninput: edited },
      h("div", { class: "stack" }, sections),
      aside,
    ),
  };
}
