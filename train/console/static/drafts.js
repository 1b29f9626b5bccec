// A draft is an object that holds what the user has typed or chosen in a form and not yet sent. Drafts are kept here,
// outside any page, so that they survive a change of language or a visit to another page. A reload clears them.
import { h } from "./dom.js";

const drafts = new Map();

// The draft with this key, which starts as `initial`. Callers change it in place.
export function getDraft(key, initial) {
  if (!drafts.has(key)) drafts.set(key, initial);
  return drafts.get(key);
}

export function discardDraft(key) {
  drafts.delete(key);
}

// An <input> that shows `draft[name]`, or `fallback` if the draft has none. Each edit is written to the draft, and then
// `onChange()` is called.
export function draftInput(draft, name, attributes, { fallback = "", onChange = () => {} }) {
  const input = h("input", { autocomplete: "off", ...attributes });
  const property = input.type === "checkbox" ? "checked" : "value";
  input[property] = draft[name] ?? fallback;
  input.addEventListener("input", () => {
    draft[name] = input[property];
    onChange();
  });
  return input;
}
