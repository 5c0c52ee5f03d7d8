import TASKS from "./tasks.js";

const orDash = (spell) => (value) => (value == null ? "–" : spell(value));
const digits = (value, count) => value.toLocaleString("en", { maximumSignificantDigits: count });

export const count = orDash((value) => value.toLocaleString("en"));
export const number = orDash((value) => digits(value, 3));
export const percent = orDash((value) => `${(100 * value).toFixed(1)}%`);
export const ratio = orDash(
  (value) => `${value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 2 : 1 })}x`,
);
export const milliseconds = orDash((value) => `${digits(value, 3)} ms`);
export const bandwidth = (mbit) => (mbit < 1000 ? `${mbit} Mbit/s` : `${mbit / 1000} Gbit/s`);
export const moment = (text) =>
  new Date(text).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

export const bytes = orDash((value) => {
  const power = Math.min(Math.floor(Math.log10(Math.max(value, 1)) / 3), 5);
  return `${digits(value / 1000 ** power, 3)} ${["B", "kB", "MB", "GB", "TB", "PB"][power]}`;
});

export const duration = orDash((seconds) => {
  if (seconds < 120) return `${digits(seconds, seconds < 10 ? 2 : 3)} s`;
  return seconds < 7200 ? `${digits(seconds / 60, 3)} min` : `${digits(seconds / 3600, 3)} h`;
});

// Of a record or a summary.
export const allBytes = ({ bytes_sent, other_bytes }) =>
  other_bytes == null ? null : bytes_sent + other_bytes;
export const stepsRatio = ({ compression_ratio }) =>
  compression_ratio != null && `steps alone: ${ratio(compression_ratio)}`;

// Without each start's first steps, as a comparison has it.
export const pace = (summary) => summary.steady ?? summary;

// A task's first score is its main one.
export function scoreKinds({ task, script }) {
  if (!script?.score) return TASKS[task];
  return [{ ...TASKS.script[0], title: script.score, heading: script.score }];
}
export const mainKind = (spec) => scoreKinds(spec)[0];
export const scoreSpelling = (kind) => (kind.is_share ? percent : orDash((value) => digits(value, 4)));
export const score = (kind, record) => scoreSpelling(kind)(record.scores[kind.name]);
// A difference or a margin, in the kind's unit.
export function amount(kind, value, signDisplay = "auto") {
  if (kind.has_any_scale) return value.toLocaleString("en", { signDisplay, maximumSignificantDigits: 3 });
  const places = kind.is_share ? 1 : 3;
  const options = { signDisplay, minimumFractionDigits: places, maximumFractionDigits: places };
  return ((kind.is_share ? 100 : 1) * value).toLocaleString("en", options);
}
export const sentence = (text) => text.replace(/\.?$/, ".");
// Not a field's or a method's name, which keeps its spelling.
export const capitalized = (text) =>
  sentence(text).replace(
    /^(the|there|this|these|a|an|it|one|only|no|every|something|expected|unknown|give|name|use|set|with) /,
    (word) => word[0].toUpperCase() + word.slice(1),
  );
