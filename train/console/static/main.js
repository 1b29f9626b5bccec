// The console's entry point. It draws the header, and shows the page that the URL's hash names:
//
//   #/datasets                                  all stores
//   #/datasets/STORE[/VERSION]                  one store
//   #/datasets/STORE/VERSION/EPISODE[/FILTER]   the episode viewer
//   #/new[/STORE/VERSION]                       the form for a new run
//   #/runs[/RUN]                                all runs, or one
//
// A page is an async function that returns its elements. Its arguments are an AbortSignal, which is aborted when the
// page is left, and the parts of the hash after the section's name.
import { ApiError, hasToken } from "./api.js";
import { h, notice, pageUrl, setChildren } from "./dom.js";
import { episodePage } from "./episode-page.js";
import { errorMessage } from "./errors.js";
import { language, switchLanguage, t } from "./language.js";
import { newRunPage } from "./new-run-page.js";
import { runListPage } from "./run-list.js";
import { runPage } from "./run-page.js";
import { storeListPage } from "./store-list.js";
import { storePage } from "./store-page.js";

const SECTIONS = ["datasets", "new", "runs"];

// The page on the screen keeps working while the next one loads, so each has its own AbortController.
let visiblePage = new AbortController();
let latestRequestedPage;

function choosePage(section, parts) {
  if (section === "new") return newRunPage;
  if (section === "runs") return parts.length > 0 ? runPage : runListPage;
  if (parts.length === 0) return storeListPage;
  return parts.length <= 2 ? storePage : episodePage;
}

function header(currentSection) {
  const logo = h("img", { src: "static/icon.svg", alt: "roboshard" });
  const links = SECTIONS.map((section) =>
    h("a", { href: pageUrl(section), "aria-current": section === currentSection && "page" }, t(`nav.${section}`)),
  );
  function changeLanguage() {
    switchLanguage();
    showPage({ scrollToTop: false });
  }
  return [
    h("a.brand", { href: pageUrl("datasets") }, logo, h("span", {}, "roboshard")),
    h("nav", {}, links),
    h("button.plain", { onclick: changeLanguage }, t("other_language")),
  ];
}

// Returns the page's elements, or a notice that says why it cannot be shown.
async function loadPage(signal, section, encodedParts) {
  try {
    if (!hasToken()) throw new ApiError("token");
    const parts = encodedParts.filter(Boolean).map(decodeURIComponent);
    const page = choosePage(section, parts);
    return await page(signal, ...parts);
  } catch (error) {
    const isMalformedUrl = error instanceof URIError;
    return notice("bad", errorMessage(isMalformedUrl ? new ApiError("not_found", location.hash) : error));
  }
}

async function showPage({ scrollToTop }) {
  const thisPage = new AbortController();
  latestRequestedPage = thisPage;
  const [requestedSection, ...parts] = location.hash.slice("#/".length).split("/");
  const section = SECTIONS.includes(requestedSection) ? requestedSection : "datasets";
  document.documentElement.lang = language;
  document.title = `${t(`nav.${section}`)} · roboshard`;
  setChildren(document.getElementById("top"), header(section));

  const container = document.getElementById("page");
  container.setAttribute("aria-busy", true);
  const content = await loadPage(thisPage.signal, section, parts);
  if (thisPage !== latestRequestedPage) {
    thisPage.abort(); // the user went elsewhere while it loaded
    return;
  }
  visiblePage.abort();
  visiblePage = thisPage;
  setChildren(container, content);
  container.setAttribute("aria-busy", false);
  if (scrollToTop) scrollTo(0, 0);
}

addEventListener("hashchange", () => showPage({ scrollToTop: true }));
showPage({ scrollToTop: false });
