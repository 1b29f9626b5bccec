// The frame around the pages, and which page an address shows.
import { explainedError } from "./actions.js";
import { Refusal, hasToken } from "./api.js";
import { address, fill, h, notice } from "./dom.js";
import { episodePage } from "./episode.js";
import { language, switchLanguage, t } from "./language.js";
import { newRunPage } from "./new-run.js";
import { runPage, runsPage } from "./runs.js";
import { storePage } from "./store.js";
import { storesPage } from "./stores.js";

const SECTIONS = new Map([
  ["datasets", (signal, ...parts) => [storesPage, storePage, storePage, episodePage][Math.min(parts.length, 3)](signal, ...parts)],
  ["new", newRunPage],
  ["runs", (signal, name) => (name ? runPage(signal, name) : runsPage(signal))],
]);

let shown = new AbortController(); // of the page on the screen, which works until the next takes its place
let loading;

function header(section) {
  const link = (name) => h("a", { href: address(name), "aria-current": name === section && "page" }, t(`nav.${name}`));
  return [
    h("a.brand", { href: address("datasets") }, h("img", { src: "static/icon.svg", alt: "roboshard" }), h("span", {}, "roboshard")),
    h("nav", {}, [...SECTIONS.keys()].map(link)),
    h("button.plain", { onclick: () => (switchLanguage(), show()) }, t("other_language")),
  ];
}

async function load(signal, section, parts) {
  try {
    if (!hasToken()) throw new Refusal("token");
    return await SECTIONS.get(section)(signal, ...parts.filter(Boolean).map(decodeURIComponent));
  } catch (error) {
    return notice("bad", explainedError(error instanceof URIError ? new Refusal("not_found", location.hash) : error));
  }
}

async function show(hashChange) {
  const [page, own] = [document.getElementById("page"), (loading = new AbortController())];
  const [asked, ...parts] = location.hash.slice(2).split("/");
  const section = SECTIONS.has(asked) ? asked : "datasets";
  document.documentElement.lang = language;
  document.title = `${t(`nav.${section}`)} · roboshard`;
  fill(document.getElementById("top"), header(section));
  page.setAttribute("aria-busy", true);
  const content = await load(own.signal, section, parts);
  if (own !== loading) return own.abort();
  shown.abort();
  shown = own;
  fill(page, content);
  page.setAttribute("aria-busy", false);
  if (hashChange) scrollTo(0, 0);
}

addEventListener("hashchange", show);
show();
