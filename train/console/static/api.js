// Requests to the server, with the token. Changes are sent in order, and no answer is older than a change that was made.
import { known } from "./language.js";

const given = new URLSearchParams(location.search).get("token");
if (given) {
  localStorage.setItem("token", given);
  history.replaceState(null, "", location.pathname + location.hash);
}

export const hasToken = () => Boolean(localStorage.getItem("token"));
export const path = (...parts) => parts.map(encodeURIComponent).join("/");

// `code` names a string, and `detail` is the server's own word for it.
export class Refusal extends Error {
  constructor(code, detail = "") {
    super(detail);
    this.code = known(`error.${code}`) ? code : "failed";
    this.detail = detail;
  }
}

// By itself, this is for what no change affects, such as a version's pictures.
export async function request(route, method = "GET", body) {
  const headers = { Authorization: `Bearer ${localStorage.getItem("token")}`, "Content-Type": "application/json" };
  const response = await fetch(`api/${route}`, { method, headers, body: body && JSON.stringify(body) }).catch(() => {
    throw new Refusal("offline");
  });
  const answer = await response.json().catch(() => null);
  if (!response.ok || answer === null) throw new Refusal(answer?.code, answer?.detail);
  return answer;
}

let lastChange = Promise.resolve();
let unanswered = 0;

export function change(route, method, body) {
  unanswered += 1;
  const sent = lastChange.then(() => request(route, method, body));
  lastChange = sent.catch(() => {}).then(() => (unanswered -= 1));
  return sent;
}

export async function read(route) {
  for (;;) {
    const before = lastChange;
    await before;
    const answer = await request(route);
    if (lastChange === before) return answer;
  }
}

addEventListener("beforeunload", (event) => unanswered && event.preventDefault());
