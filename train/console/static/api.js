// Requests to the server, with the token, and what is shown when one fails.
import { fill, h, notice } from "./dom.js";
import { known, t } from "./language.js";

const given = new URLSearchParams(location.search).get("token");
if (given) {
  localStorage.setItem("token", given);
  history.replaceState(null, "", location.pathname + location.hash);
}

export const hasToken = () => Boolean(localStorage.getItem("token"));
export const path = (...parts) => parts.map(encodeURIComponent).join("/");

export class Refusal extends Error {
  constructor(code, detail) {
    super([t(known(`error.${code}`) ? `error.${code}` : "error.failed"), detail].filter(Boolean).join(" "));
    this.code = code;
  }
}

export async function api(route, method = "GET", body) {
  const headers = { Authorization: `Bearer ${localStorage.getItem("token")}`, "Content-Type": "application/json" };
  const response = await fetch(`api/${route}`, { method, headers, body: body && JSON.stringify(body) }).catch(() => {
    throw new Refusal("offline");
  });
  const answer = await response.json().catch(() => ({}));
  if (!response.ok) throw new Refusal(answer.code, answer.detail);
  return answer;
}

export const calm = () => fill(document.getElementById("trouble"));

export function complain(error) {
  if (!(error instanceof Refusal)) console.error(error);
  const dismiss = h("button", { onclick: calm }, t("dismiss"));
  fill(document.getElementById("trouble"), notice("bad", h("span", {}, error.message), dismiss));
}

// An event handler that shows its failure, and is not started twice by a double click.
export function act(work) {
  let busy = false;
  return async (event) => {
    if (event?.type === "submit") event.preventDefault();
    if (busy) return;
    busy = true;
    calm();
    await Promise.resolve().then(() => work(event)).catch(complain);
    busy = false;
  };
}

// Calls `work` again and again, until the page is left.
export async function poll(signal, seconds, work) {
  let failed = false;
  while (await new Promise((done) => setTimeout(() => done(!signal.aborted), 1000 * seconds))) {
    if (document.hidden) continue;
    try {
      await work();
      if (failed) calm();
      failed = false;
    } catch (error) {
      if (!signal.aborted) complain(error);
      failed = true;
    }
  }
}
