// Shows errors: as a translated message inside a page, or in the list at the foot of the window.
import { ApiError } from "./api.js";
import { h, notice } from "./dom.js";
import { hasString, language, t } from "./language.js";

// An element with the string `key`, followed by `detail`, which is English text from the server. In another language
// the detail is folded away. If the string has a {detail} blank, the detail goes there instead.
export function messageWithDetail(key, detail) {
  const message = t(key, { detail });
  const messageIncludesDetail = message !== t(key, { detail: "" });
  if (!detail || messageIncludesDetail) return h("span.reason", {}, message);

  const englishText = h("span", { lang: "en" }, detail);
  if (language === "en") return h("span.reason", {}, message, " ", englishText);
  return h("span.reason", {}, message, " ", h("details", {}, h("summary", {}, t("original")), englishText));
}

// An element that describes an ApiError, a { code, detail } from the server, or any other exception.
export function errorMessage(error) {
  const isBugInPage = error instanceof Error && !(error instanceof ApiError);
  if (isBugInPage) console.error(error);
  const key = hasString(`error.${error.code}`) ? `error.${error.code}` : "error.failed";
  return messageWithDetail(key, error.detail ?? error.message);
}

// Add an error to the list at the foot of the window, and return its element. It stays until it is dismissed or
// removed, also on other pages. The optional `headline` says which action failed.
export function showError(error, headline) {
  const text = h("span", {}, headline && h("b", {}, headline, " "), errorMessage(error));
  const element = notice("bad", text, h("button", { onclick: () => element.remove() }, t("dismiss")));
  const list = document.getElementById("errors");
  const duplicate = [...list.children].find((earlier) => earlier.textContent === element.textContent);
  duplicate?.remove();
  list.append(element);
  return element;
}
