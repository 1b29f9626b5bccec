// The buttons that mark an episode. Pressing the one that is on takes the mark away.
import { api, complain, path } from "./api.js";
import { h } from "./dom.js";
import { t } from "./language.js";

export const KINDS = ["approved", "rejected", "held_out"];

let queue = Promise.resolve(); // so that quick presses reach the server in order

export function setMarks(name, id, episodes, mark, only_unmarked = false) {
  const sent = queue.then(() => api(path("stores", name, id, "marks"), "PUT", { episodes, mark, only_unmarked }));
  queue = sent.catch(() => {});
  return sent;
}

export function markButtons(name, id, number, mark, onchange) {
  const press = async (kind) => {
    const wanted = kind === mark ? null : kind;
    const store = await setMarks(name, id, [number], wanted);
    mark = wanted;
    buttons.forEach((button, place) => button.setAttribute("aria-pressed", KINDS[place] === mark));
    onchange(store);
  };
  const buttons = KINDS.map((kind) =>
    h(`button.${kind}`, { id: `${kind}-${number}`, "aria-pressed": String(kind === mark), onclick: () => press(kind).catch(complain) }, t(`mark.do.${kind}`)),
  );
  return h("div.marks", { role: "group", "aria-label": t("episode.title", { number: String(number) }) }, buttons);
}
