// What was typed or chosen, and not yet sent. It outlasts a page, so another language or a look elsewhere loses nothing.
import { h } from "./dom.js";

const drafts = new Map();

export function draftOf(key, initial) {
  if (!drafts.has(key)) drafts.set(key, initial);
  return drafts.get(key);
}

export const discardDraft = (key) => drafts.delete(key);

// An input that shows `draft[name]`, or else `saved`, and keeps the draft up to date.
export function draftInput(draft, name, attributes, saved = "", onchange = () => {}) {
  const input = h("input", { autocomplete: "off", ...attributes });
  const property = input.type === "checkbox" ? "checked" : "value";
  input[property] = draft[name] ?? saved;
  input.addEventListener("input", () => {
    draft[name] = input[property];
    onchange();
  });
  return input;
}
