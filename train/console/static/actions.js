// Doing what was clicked once, asking before what cannot be undone, and keeping a failure in sight.
import { Refusal } from "./api.js";
import { h, notice } from "./dom.js";
import { known, language, t } from "./language.js";

// By a double click's second half, or a held key's repeat, the button may mean something that was not seen.
function refuseRepeat(event) {
  const isRepeat = event.type === "click" ? event.detail > 1 : event.repeat && ["Enter", " "].includes(event.key);
  if (!isRepeat || !event.target.closest?.("button:not(.repeats), a")) return;
  event.preventDefault();
  event.stopPropagation();
}
addEventListener("click", refuseRepeat, true);
addEventListener("keydown", refuseRepeat, true);

// A string of the page, and the server's words. Those are English, so in another language they are folded away.
export function explained(key, detail) {
  const said = t(key, { detail });
  if (!detail || t(key, { detail: "" }) !== said) return h("span.reason", {}, said);
  const words = h("span", { lang: "en" }, detail);
  return h("span.reason", {}, said, " ", language === "en" ? words : h("details", {}, h("summary", {}, t("original")), words));
}

export function explainedError(error) {
  if (error instanceof Error && !(error instanceof Refusal)) console.error(error);
  return explained(known(`error.${error.code}`) ? `error.${error.code}` : "error.failed", error.detail ?? error.message);
}

// It stays until it is dismissed, also on other pages. `what` says which action failed.
export function complain(error, what) {
  const trouble = document.getElementById("trouble");
  const element = notice("bad", h("span", {}, what && h("b", {}, what, " "), explainedError(error)), h("button", { onclick: () => element.remove() }, t("dismiss")));
  [...trouble.children].find((earlier) => earlier.textContent === element.textContent)?.remove();
  trouble.append(element);
  return element;
}

// An event handler that runs one at a time. Its failure is shown until it is tried again.
export function act(work) {
  let busy = false;
  let complaint;
  return async (event) => {
    if (event?.type === "submit") event.preventDefault();
    if (busy) return;
    busy = true;
    complaint?.remove();
    try {
      await work(event);
    } catch (error) {
      complaint = complain(error);
    }
    busy = false;
  };
}

// Calls `work` again and again, until the page is left.
export async function poll(signal, seconds, work) {
  let complaint;
  while (await new Promise((done) => setTimeout(() => done(!signal.aborted), 1000 * seconds))) {
    if (document.hidden) continue;
    const error = await work().then(() => null, (failure) => failure);
    complaint?.remove();
    complaint = error && complain(error);
  }
  complaint?.remove();
}

export function confirmed(question, yes) {
  const answer = (value, text, kind) => h("button", { value, class: kind }, text);
  const form = h("form.row", { method: "dialog" }, answer("no", t("cancel")), answer("yes", yes, "danger"));
  const dialog = document.body.appendChild(h("dialog", {}, h("p", {}, question), form));
  dialog.showModal();
  return new Promise((done) =>
    dialog.addEventListener("close", () => {
      dialog.remove();
      done(dialog.returnValue === "yes");
    }),
  );
}
