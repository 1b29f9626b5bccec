// The reader's language, and numbers and dates in it.
import { STRINGS } from "./strings.js";

export let language = localStorage.getItem("language") ?? (navigator.language.startsWith("zh") ? "zh" : "en");

export function switchLanguage() {
  language = language === "zh" ? "en" : "zh";
  localStorage.setItem("language", language);
}

export const t = (key, values = {}) =>
  STRINGS[key][language === "zh" ? 1 : 0].replace(/\{(\w+)\}/g, (_, name) =>
    typeof values[name] === "number" ? count(values[name]) : values[name],
  );

export const known = (key) => Object.hasOwn(STRINGS, key);
export const count = (value) => value.toLocaleString(language);
export const date = (value) => (value ? new Date(value).toLocaleString(language, { dateStyle: "medium", timeStyle: "short" }) : "–");
export const percent = (share) => (share == null ? "–" : `${figure(100 * share, 2)}%`);

export function figure(value, digits = 4) {
  if (typeof value !== "number") return "–";
  const size = Math.abs(value);
  if (size && (size < 1e-4 || size >= 1e9)) return value.toExponential(1);
  return size >= 1000 ? count(Math.round(value)) : String(Number(value.toPrecision(digits)));
}

// As people type one: 1000, 1,000, 1 000, 1e3, or in full-width digits. Null for anything else.
export function wholeNumber(typed) {
  const text = typed.normalize("NFKC").trim();
  return /^(\d+(e\d\d?)?|[1-9]\d{0,2}([,_ ]\d{3})+)$/i.test(text) ? Number(text.replace(/[,_ ]/g, "")) : null;
}

export function bytes(size) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(size, 1)) / 3));
  return `${(size / 1000 ** power).toFixed(power ? 1 : 0)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}
