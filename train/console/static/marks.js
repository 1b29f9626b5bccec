// The buttons that mark an episode. Each sets its mark, however often it is pressed, and the last takes any away.
import { complain } from "./actions.js";
import { change, path } from "./api.js";
import { h } from "./dom.js";
import { t } from "./language.js";

export const KINDS = ["approved", "rejected", "held_out"];

export const setMarks = (name, id, episodes, mark, only_unmarked = false) =>
  change(path("stores", name, id, "marks"), "PUT", { episodes, mark, only_unmarked });

// The element's `press(kind)` does what a click does, and `show(mark)` takes one that was made elsewhere.
export function markButtons(name, id, number, mark, onchange) {
  const label = t("episode.title", { number: String(number) });
  const buttons = KINDS.map((kind) => h(`button.${kind}`, { onclick: () => press(kind) }, t(`mark.do.${kind}`)));
  const clear = h("button", { onclick: () => press(null) }, t("mark.do.clear"));
  const element = h("div.marks", { role: "group", "aria-label": label }, buttons, clear);
  let unanswered = 0;

  function show(saved) {
    mark = saved;
    buttons.forEach((button, place) => button.setAttribute("aria-pressed", KINDS[place] === mark));
    element.setAttribute("aria-busy", unanswered > 0);
  }

  async function press(kind) {
    unanswered += 1;
    show(mark);
    try {
      const store = await setMarks(name, id, [number], kind);
      mark = kind;
      onchange?.(store);
    } catch (error) {
      complain(error, t("mark.failed", { episode: label }));
    }
    unanswered -= 1;
    show(mark);
  }

  show(mark);
  return Object.assign(element, { press, show });
}
