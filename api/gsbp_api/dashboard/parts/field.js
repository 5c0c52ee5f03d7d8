import { h } from "../dom.js";

// What cannot be read is sent as it was typed, and the service says what is wrong with it.
const asNumber = (text) => (Number.isFinite(Number(text)) ? Number(text) : text);
const asWords = (text) => (text === "none" ? [] : text.split(/[\s,]+/).filter(Boolean));
// Spaces part them, but not inside quotes. No other character has a meaning.
const asArguments = (text) =>
  text
    .match(/(?:"[^"]*"|'[^']*'|\S)+/g)
    .map((word) => word.replace(/"([^"]*)"|'([^']*)'/g, (_, double, single) => double ?? single));
const spellArgument = (text) => (/^[^\s"']+$/.test(text) ? text : `"${text.replaceAll('"', `"'"'"`)}"`);
const KINDS = {
  arguments: asArguments,
  text: (text) => text,
  number: (text) => (text === "none" ? null : asNumber(text)),
  truth: (text) => text === "yes",
  words: asWords,
  numbers: (text) => asWords(text).map(asNumber),
  json(text) {
    try {
      return JSON.parse(text);
    } catch {
      return text;
    }
  },
};

function spell(value) {
  if (typeof value === "boolean") return value ? "yes" : "no";
  if (Array.isArray(value) && typeof value[0] !== "object") return value.join(", ") || "none";
  return value === null ? "none" : typeof value === "object" ? JSON.stringify(value) : String(value);
}

// An empty field means its default, which it shows faintly.
export function field([path, label, kind, hint], usual, choices) {
  const shared = { id: path, "aria-describedby": `${path}-about` };
  const values = kind === "truth" ? ["yes", "no"] : Array.isArray(kind) && kind;
  const placeholder = usual == null ? "" : spell(usual);
  const option = (value, title = value) => h("option", { value }, title);
  const input = values
    ? h(
        "select",
        shared,
        option("", placeholder ? `${placeholder} (default)` : "automatic"),
        values.map((v) => option(v)),
      )
    : h("input", {
        ...shared,
        placeholder,
        list: choices[kind] && `${path}-list`,
        autocomplete: "off",
        spellcheck: "false",
      });
  const problem = h("p", { class: "problem", hidden: true });
  const element = h(
    "div",
    {},
    h("label", { for: path }, label),
    input,
    choices[kind] &&
      h(
        "datalist",
        { id: `${path}-list` },
        choices[kind].map((value) => option(value)),
      ),
    h("div", { id: `${path}-about` }, problem, hint && h("p", { class: "hint" }, hint)),
  );
  return {
    path,
    element,
    input,
    read: () => (input.value.trim() ? (KINDS[kind] ?? KINDS.text)(input.value.trim()) : undefined),
    type(text) {
      input.value = text;
      if (text) element.closest("details")?.setAttribute("open", "");
    },
    write(value) {
      const spelling = { arguments: (words) => words.map(spellArgument).join(" "), json: JSON.stringify }[kind];
      this.type(value === undefined ? "" : (spelling ?? spell)(value));
    },
    complain(message) {
      Object.assign(problem, { textContent: message ?? "", hidden: !message });
      input.ariaInvalid = message ? "true" : null;
      if (message) element.closest("details")?.setAttribute("open", "");
    },
  };
}
