// The page's language, English or Chinese, and the lookup of its strings.
import { STRINGS } from "./strings.js";

const browserLanguage = navigator.language.startsWith("zh") ? "zh" : "en";

export let language = localStorage.getItem("language") ?? browserLanguage;

export function switchLanguage() {
  language = language === "zh" ? "en" : "zh";
  localStorage.setItem("language", language);
}

export const hasString = (key) => Object.hasOwn(STRINGS, key);

// Translate: the string `key` in the page's language, with each {name} in it replaced by `values[name]`. A value that
// is a number gets thousands separators.
export function t(key, values = {}) {
  const [english, chinese] = STRINGS[key];
  const template = language === "zh" ? chinese : english;
  return template.replace(/\{(\w+)\}/g, (_, name) => {
    const value = values[name];
    return typeof value === "number" ? value.toLocaleString(language) : value;
  });
}
