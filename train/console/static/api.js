// Requests to the console's server. Changes are sent one at a time and in order, and `read` never returns an answer
// from before the latest change, so a slow poll cannot undo on the screen what the user has just done.
import { hasString } from "./language.js";

// The address that the console prints carries the token. It is saved, and taken out of the address bar.
const tokenInUrl = new URLSearchParams(location.search).get("token");
if (tokenInUrl) {
  localStorage.setItem("token", tokenInUrl);
  history.replaceState(null, "", location.pathname + location.hash);
}

let lastChange = Promise.resolve(); // resolves once every change so far has succeeded or failed
let pendingChanges = 0;

// Make the browser ask before the tab is closed with changes still unsaved.
addEventListener("beforeunload", (event) => {
  if (pendingChanges > 0) event.preventDefault();
});

export const hasToken = () => Boolean(localStorage.getItem("token"));

// A route below /api, from parts that may contain any character.
export const apiRoute = (...parts) => parts.map(encodeURIComponent).join("/");

// A request that failed. `code` selects the string "error.CODE", and `detail` is the server's own text, in English.
export class ApiError extends Error {
  constructor(code, detail = "") {
    super(detail);
    this.code = hasString(`error.${code}`) ? code : "failed";
    this.detail = detail;
  }
}

// Send a request at once, and return its JSON answer or throw an ApiError. Call this directly only for what the user's
// changes cannot affect, such as a version's images. Otherwise use `read` or `sendChange`.
export async function request(route, method = "GET", body) {
  const headers = { Authorization: `Bearer ${localStorage.getItem("token")}`, "Content-Type": "application/json" };
  const response = await fetch(`api/${route}`, { method, headers, body: body && JSON.stringify(body) }).catch(() => {
    throw new ApiError("offline");
  });
  const answer = await response.json().catch(() => null);
  if (!response.ok || answer === null) throw new ApiError(answer?.code, answer?.detail);
  return answer;
}

// Send a PUT or a POST once all earlier changes have been answered.
export function sendChange(route, method, body) {
  pendingChanges += 1;
  const answer = lastChange.then(() => request(route, method, body));
  const settled = answer.catch(() => {}); // the caller handles a failure, and later changes are still sent
  lastChange = settled.then(() => {
    pendingChanges -= 1;
  });
  return answer;
}

// Send a GET once all changes have been answered. If another change is made meanwhile, send it again.
export async function read(route) {
  while (true) {
    const awaitedChange = lastChange;
    await awaitedChange;
    const answer = await request(route);
    if (lastChange === awaitedChange) return answer;
  }
}
