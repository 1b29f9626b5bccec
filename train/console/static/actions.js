// Runs the asynchronous work of a page: event handlers, polling, and asking for confirmation. Importing this module
// also makes every button and link ignore double clicks and held keys.
import { h } from "./dom.js";
import { showError } from "./errors.js";
import { t } from "./language.js";

// The page may change after the first click, so the second half of a double click, or a held key's repeat, could act on
// something that the user has not seen. Buttons that are safe to repeat have the class "repeats".
function ignoreRepeat(event) {
  const isDoubleClick = event.type === "click" && event.detail > 1;
  const isHeldKey = event.type === "keydown" && event.repeat && ["Enter", " "].includes(event.key);
  if ((isDoubleClick || isHeldKey) && event.target.closest?.("button:not(.repeats), a")) {
    event.preventDefault();
    event.stopPropagation();
  }
}
addEventListener("click", ignoreRepeat, { capture: true });
addEventListener("keydown", ignoreRepeat, { capture: true });

// Make an event handler from the async function `work`. Events are ignored while it is still running. If it fails, the
// error is shown until the next attempt.
export function asyncHandler(work) {
  let isRunning = false;
  let shownError;
  return async (event) => {
    if (event?.type === "submit") event.preventDefault();
    if (isRunning) return;
    isRunning = true;
    shownError?.remove();
    try {
      await work(event);
    } catch (error) {
      shownError = showError(error);
    }
    isRunning = false;
  };
}

// Call the async function `work` after every pause of `seconds`, until `signal` is aborted, and not while the tab is
// hidden. If it fails, the error is shown until it next succeeds.
export async function poll(signal, seconds, work) {
  let shownError;
  while (true) {
    await new Promise((resolve) => setTimeout(resolve, 1000 * seconds));
    if (signal.aborted) break;
    if (document.hidden) continue;
    try {
      await work();
      shownError?.remove();
    } catch (error) {
      shownError?.remove();
      shownError = showError(error);
    }
  }
  shownError?.remove();
}

// Ask a question in a modal dialog. The result is a promise of whether the user pressed the button `yesLabel`.
export function askToConfirm(question, yesLabel) {
  const buttons = h("form.row", { method: "dialog" },
    h("button", { value: "no" }, t("cancel")),
    h("button.danger", { value: "yes" }, yesLabel),
  );
  const dialog = h("dialog", {}, h("p", {}, question), buttons);
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    });
  });
}
