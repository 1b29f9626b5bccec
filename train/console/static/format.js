// Formats numbers, dates and names for display in the page's language, and parses the numbers that users type.
import { language, t } from "./language.js";

export const NO_VALUE = "–";

const BYTE_UNITS = ["B", "kB", "MB", "GB", "TB"];
const SHORT_ID_LENGTH = 12;
const PLAIN_INTEGER = /^\d+(e\d\d?)?$/i; // 1000 or 1e3
const GROUPED_INTEGER = /^[1-9]\d{0,2}([,_ ]\d{3})+$/; // 1,000 or 1_000 or 1 000

export const formatCount = (value) => value.toLocaleString(language);

// A measurement, to `digits` significant digits. From 1,000 up it is rounded to a whole number instead, and a very
// small or very large one gets an exponent.
export function formatNumber(value, digits = 4) {
  if (typeof value !== "number") return NO_VALUE;
  const magnitude = Math.abs(value);
  const isTiny = magnitude > 0 && magnitude < 1e-4;
  if (isTiny || magnitude >= 1e9) return value.toExponential(1);
  if (magnitude >= 1000) return formatCount(Math.round(value));
  return String(Number(value.toPrecision(digits))); // Number() drops trailing zeros
}

export function formatPercent(fraction) {
  return fraction == null ? NO_VALUE : `${formatNumber(100 * fraction, 2)}%`;
}

export function formatBytes(bytes) {
  const powerOf1000 = Math.floor(Math.log10(Math.max(bytes, 1)) / 3);
  const unit = Math.min(powerOf1000, BYTE_UNITS.length - 1);
  const decimals = unit === 0 ? 0 : 1;
  return `${(bytes / 1000 ** unit).toFixed(decimals)} ${BYTE_UNITS[unit]}`;
}

// `time` is ISO 8601 text, or milliseconds since 1970.
export function formatDate(time) {
  if (!time) return NO_VALUE;
  return new Date(time).toLocaleString(language, { dateStyle: "medium", timeStyle: "short" });
}

// An episode's number is a name and not a count, so it is passed as text and gets no thousands separators.
export const episodeTitle = (number) => t("episode.title", { number: String(number) });

export const shortId = (versionId) => versionId.slice(0, SHORT_ID_LENGTH);
export const versionLabel = (version) => [shortId(version.id), ...version.tags].join(" · ");

// The whole number that the user typed, or null if the text is not one.
export function parseWholeNumber(typed) {
  const text = typed.normalize("NFKC").trim(); // NFKC turns the full-width digits of a Chinese keyboard into ASCII
  if (!PLAIN_INTEGER.test(text) && !GROUPED_INTEGER.test(text)) return null;
  return Number(text.replace(/[,_ ]/g, ""));
}
