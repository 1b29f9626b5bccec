// Helpers that build the console's DOM elements. Strings only ever become text nodes, so text from a dataset or a run
// cannot turn into markup.
import { t } from "./language.js";

// Make an HTML element, as in h("p.note.small", { title: "...", onclick: handler }, child, ...).
//
// The selector is a tag with any classes. An attribute named "on..." is an event listener, and one that is false, null
// or undefined is left out. Children may be nested in arrays, and falsy ones other than 0 are left out, so that
// `condition && element` is an optional child.
export function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  return populate(element, attributes, children);
}

// Like `h`, for an SVG element. Its classes go in the attributes.
export function svg(tag, attributes, ...children) {
  return populate(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

// Replace an element's children with others, given as for `h`.
export function setChildren(element, ...children) {
  element.replaceChildren(...flattenChildren(children));
}

function flattenChildren(children) {
  return children.flat(Infinity).filter((child) => child === 0 || child);
}

function populate(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) {
      element.addEventListener(name.slice("on".length), value);
    } else if (value !== false && value != null) {
      element.setAttribute(name, value === true ? "" : value);
    }
  }
  element.append(...flattenChildren(children));
  return element;
}

// A part of a page that follows polled data. Its method `show(data)` sets its content to `draw(data)`, but only if the
// data has changed, so that polling does not disturb a selection or an open menu. A control with an id keeps its focus.
export function region(draw) {
  const element = h("div.region");
  let shownJson;
  element.show = (data) => {
    const json = JSON.stringify(data);
    if (json === shownJson) return;
    shownJson = json;
    const focusedId = element.contains(document.activeElement) && document.activeElement.id;
    setChildren(element, draw(data));
    if (focusedId) document.getElementById(focusedId)?.focus();
  };
  return element;
}

// The link to one of the console's pages, as in pageUrl("runs", name).
export function pageUrl(...parts) {
  return "#/" + parts.map(encodeURIComponent).join("/");
}

// For these two, `tone` is a CSS class that sets the colour, such as "good", "warn", "bad" or "info".
export const badge = (tone, text) => h(`span.badge.${tone}`, {}, text);
export const notice = (tone, ...children) => h(`div.notice.${tone}`, {}, children);

export const card = (title, ...children) => h("section.card", {}, title && h("h2", {}, title), children);
export const field = (label, control) => h("label.field", {}, h("span", {}, label), control);
export const option = (value, text, selectedValue) => h("option", { value, selected: value === selectedValue }, text);

// Each column is { heading, cell, className }: the key of its heading's string, a function from a row to the cell's
// content, and optionally the cells' CSS class.
export function table(columns, rows, rowClassName = () => null) {
  const headings = columns.map(({ heading, className }) => h("th", { class: className, scope: "col" }, t(heading)));
  function tableRow(row) {
    // On a narrow screen, the style sheet hides the headings and shows `data-label` in each cell.
    const cells = columns.map(({ heading, cell, className }) =>
      h("td", { class: className, "data-label": t(heading) }, cell(row)),
    );
    return h("tr", { class: rowClassName(row) }, cells);
  }
  return h("table", {}, h("thead", {}, h("tr", {}, headings)), h("tbody", {}, rows.map(tableRow)));
}
