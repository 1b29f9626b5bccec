// Building elements. Text only ever becomes a text node, so nothing from a dataset or a run can turn into markup.
import { t } from "./language.js";

const present = (children) => children.flat(Infinity).filter((child) => child === 0 || child);

function fitted(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...present(children));
  return element;
}

// h("p.note.small", {title: "..."}, child, ...)
export function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  return fitted(element, attributes, children);
}

export const svg = (tag, attributes, ...children) =>
  fitted(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const fill = (element, ...children) => element.replaceChildren(...present(children));

// A part of a page that is drawn again only when its data changes, and keeps the keyboard's place.
export function region(draw) {
  const element = h("div.region");
  let shown;
  element.show = (data) => {
    const text = JSON.stringify(data);
    if (text === shown) return;
    shown = text;
    const focused = element.contains(document.activeElement) && document.activeElement.id;
    fill(element, draw(data));
    if (focused) document.getElementById(focused)?.focus();
  };
  return element;
}

export const address = (...parts) => "#/" + parts.map(encodeURIComponent).join("/");
export const badge = (kind, text) => h(`span.badge.${kind}`, {}, text);
export const notice = (kind, ...children) => h(`div.notice.${kind}`, {}, children);
export const card = (title, ...children) => h("section.card", {}, title && h("h2", {}, title), children);
export const shortId = (id) => h("code", { title: id }, id.slice(0, 12));
export const option = (value, text, chosen) => h("option", { value, selected: value === chosen }, text);
export const field = (label, control) => h("label.field", {}, h("span", {}, label), control);

// Columns are [string key, cell(row), class]. On a narrow screen each row becomes a block of labelled cells.
export function table(columns, rows, rowClass = () => null) {
  const head = h("tr", {}, columns.map(([key, , kind]) => h("th", { class: kind, scope: "col" }, t(key))));
  const line = (row) =>
    h("tr", { class: rowClass(row) }, columns.map(([key, cell, kind]) => h("td", { class: kind, "data-label": t(key) }, cell(row))));
  return h("table", {}, h("thead", {}, head), h("tbody", {}, rows.map(line)));
}
