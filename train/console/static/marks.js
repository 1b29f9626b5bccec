// The buttons with which a reviewer marks an episode as approved, rejected or held out, or clears its mark.
// They do not toggle: pressing one twice leaves its mark set.
import { apiRoute, sendChange } from "./api.js";
import { h } from "./dom.js";
import { showError } from "./errors.js";
import { episodeTitle } from "./format.js";
import { t } from "./language.js";

export const MARKS = ["approved", "rejected", "held_out"];

// Give the episodes with these numbers a mark, or none for null. The answer is the store's new description.
export function saveMarks(storeName, versionId, numbers, mark, { onlyUnmarked = false } = {}) {
  const body = { episodes: numbers, mark, only_unmarked: onlyUnmarked };
  return sendChange(apiRoute("stores", storeName, versionId, "marks"), "PUT", body);
}

// One episode's buttons. A button shows as pressed only when the server has saved its mark, and then the optional
// `onSaved(store)` is called. The element has two methods: `press(mark)` does what a click does, and `show(mark)`
// displays a mark that was set elsewhere.
export function markButtons(storeName, versionId, number, initialMark, onSaved) {
  const title = episodeTitle(number);
  const buttons = MARKS.map((mark) => h(`button.${mark}`, { onclick: () => press(mark) }, t(`mark.do.${mark}`)));
  const clearButton = h("button", { onclick: () => press(null) }, t("mark.do.clear"));
  const element = h("div.marks", { role: "group", "aria-label": title }, buttons, clearButton);
  let savedMark = initialMark;
  let pendingRequests = 0;

  function draw() {
    buttons.forEach((button, index) => button.setAttribute("aria-pressed", MARKS[index] === savedMark));
    element.setAttribute("aria-busy", pendingRequests > 0);
  }

  function show(mark) {
    savedMark = mark;
    draw();
  }

  async function press(mark) {
    pendingRequests += 1;
    draw();
    try {
      const store = await saveMarks(storeName, versionId, [number], mark);
      savedMark = mark;
      onSaved?.(store);
    } catch (error) {
      showError(error, t("mark.failed", { episode: title }));
    }
    pendingRequests -= 1;
    draw();
  }

  draw();
  return Object.assign(element, { press, show });
}
