// The frame around the pages, and which page an address shows.
import { Refusal, calm, hasToken } from "./api.js";
import { address, fill, h, notice } from "./dom.js";
import { episodePage } from "./episode.js";
import { language, t } from "./language.js";
import { newRunPage } from "./new-run.js";
import { runPage, runsPage } from "./runs.js";
import { storePage } from "./store.js";
import { storesPage } from "./stores.js";

const SECTIONS = new Map([
  ["datasets", (signal, ...parts) => [storesPage, storePage, storePage, episodePage][Math.min(parts.length, 3)](signal, ...parts)],
  ["new", newRunPage],
  ["runs", (signal, name) => (name ? runPage(signal, name) : runsPage(signal))],
]);

let leaving = new AbortController();

function switchLanguage() {
  localStorage.setItem("language", language === "zh" ? "en" : "zh");
  location.reload();
}

function header(section) {
  const link = (name) => h("a", { href: address(name), "aria-current": name === section && "page" }, t(`nav.${name}`));
  return [
    h("a.brand", { href: address("datasets") }, h("img", { src: "static/icon.svg", alt: "roboshard" }), h("span", {}, "roboshard")),
    h("nav", {}, [...SECTIONS.keys()].map(link)),
    h("button.plain", { onclick: switchLanguage }, t("other_language")),
  ];
}

async function show() {
  leaving.abort();
  const { signal } = (leaving = new AbortController());
  const [asked, ...parts] = location.hash.slice(2).split("/");
  const section = SECTIONS.has(asked) ? asked : "datasets";
  document.title = `${t(`nav.${section}`)} · roboshard`;
  fill(document.getElementById("top"), header(section));
  calm();
  let content;
  try {
    if (!hasToken()) throw new Refusal("token");
    content = await SECTIONS.get(section)(signal, ...parts.filter(Boolean).map(decodeURIComponent));
  } catch (error) {
    if (!(error instanceof Refusal || error instanceof URIError)) console.error(error);
    content = notice("bad", error.message);
  }
  if (!signal.aborted) fill(document.getElementById("page"), content);
}

document.documentElement.lang = language;
addEventListener("hashchange", show);
show();
