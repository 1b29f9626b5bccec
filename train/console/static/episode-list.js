// The table of a version's episodes on a store's page, with its filter and its pager. Marking an episode never moves or
// removes a row, even if the row then fails the filter. Rows change only when the user asks for another page.
import { asyncHandler } from "./actions.js";
import { apiRoute, read } from "./api.js";
import { badge, field, h, option, pageUrl, setChildren, table } from "./dom.js";
import { getDraft } from "./drafts.js";
import { showError } from "./errors.js";
import { episodeTitle, formatCount, parseWholeNumber } from "./format.js";
import { t } from "./language.js";
import { MARKS, markButtons, saveMarks } from "./marks.js";

const PAGE_SIZE = 25;

// Where the list stands, which is remembered while the user is on another page: its filter (a mark, "unmarked", or ""
// for all), the number of its first episode, and the numbers of all the episodes that it shows.
function listPosition(versionId) {
  return getDraft(`list/${versionId}`, { markFilter: "", firstNumber: 0, numbers: [] });
}

// Make sure that the list shows this episode when the user comes back to it.
export function showInListOnReturn(versionId, number) {
  const position = listPosition(versionId);
  if (!position.numbers.includes(number)) position.firstNumber = number;
}

// The link to the episode viewer. Its Previous and Next follow `markFilter`, if there is one.
export function episodeUrl(storeName, versionId, number, markFilter) {
  const parts = ["datasets", storeName, versionId, number];
  if (markFilter) parts.push(markFilter);
  return pageUrl(...parts);
}

// Returns the elements `filter` and `body`, and `refreshMarks()`, which fetches the marks of the visible rows again.
// `onStoreChanged(store)` is called with the server's answer to each mark.
export async function episodeList(storeName, versionId, onStoreChanged) {
  const route = apiRoute("stores", storeName, versionId);
  const position = listPosition(versionId);
  const body = h("div");
  let buttonsByNumber = new Map();
  let latestRequest;

  function linkCell({ number }) {
    return h("a", { href: episodeUrl(storeName, versionId, number, position.markFilter) }, episodeTitle(number));
  }
  const columns = [
    { heading: "episode", cell: linkCell, className: "nowrap" },
    { heading: "frames", cell: (episode) => formatCount(episode.frames), className: "number" },
    { heading: "split", cell: (episode) => badge(episode.split, t(`split.${episode.split}`)) },
    { heading: "instruction", cell: instructionCell, className: "wide text" },
    { heading: "mark", cell: (episode) => buttonsByNumber.get(episode.number), className: "wide end" },
  ];

  // Show the page that begins `offset` rows after the episode `anchorNumber`. Next and Previous count from an episode
  // and not from the list's start, because marking may have taken rows out of a filtered list.
  async function loadPage(markFilter, anchorNumber, offset = 0) {
    const query = new URLSearchParams({ first: anchorNumber, offset, limit: PAGE_SIZE });
    if (markFilter) query.set("mark", markFilter);
    const thisRequest = read(`${route}/episodes?${query}`);
    latestRequest = thisRequest;
    const page = await thisRequest;
    if (thisRequest !== latestRequest) return;

    position.markFilter = markFilter;
    position.numbers = page.episodes.map((episode) => episode.number);
    position.firstNumber = position.numbers[0] ?? 0;
    buttonsByNumber = new Map();
    for (const { number, mark } of page.episodes) {
      buttonsByNumber.set(number, markButtons(storeName, versionId, number, mark, onStoreChanged));
    }
    if (page.total === 0) {
      setChildren(body, h("p.faint", {}, t("episodes.none")));
    } else {
      setChildren(body, table(columns, page.episodes), h("div.row.spread", {}, approveRestButton(), pager(page)));
    }
  }

  async function refreshMarks() {
    const numbers = [...buttonsByNumber.keys()];
    const buttons = [...buttonsByNumber.values()];
    if (numbers.length === 0) return;
    const query = numbers.map((number) => `episode=${number}`).join("&");
    const marks = await read(`${route}/marks?${query}`);
    buttons.forEach((rowButtons, row) => rowButtons.show(marks[row]));
  }

  function approveRestButton() {
    const { numbers } = position;
    const approveRest = asyncHandler(async () => {
      onStoreChanged(await saveMarks(storeName, versionId, numbers, "approved", { onlyUnmarked: true }));
      await refreshMarks();
    });
    return h("button", { onclick: approveRest }, t("mark.rest"));
  }

  // `offset` rows of the filtered list come before this page. That need not be a multiple of the page size.
  function pager({ total, offset }) {
    const { markFilter, numbers } = position;
    const rowsAfter = total - offset - numbers.length;
    const pageNumber = Math.ceil(offset / PAGE_SIZE) + 1;
    const pageCount = pageNumber + Math.ceil(rowsAfter / PAGE_SIZE);
    if (pageCount <= 1) return null;

    const goBack = asyncHandler(() => loadPage(markFilter, numbers[0], -PAGE_SIZE));
    const goForward = asyncHandler(() => loadPage(markFilter, numbers.at(-1) + 1));
    const jump = asyncHandler((event) => {
      const typed = parseWholeNumber(event.target.value) ?? pageNumber;
      const wantedPage = Math.max(1, Math.min(typed, pageCount));
      return loadPage(markFilter, 0, PAGE_SIZE * (wantedPage - 1));
    });
    return h("div.pager", {},
      h("button.repeats", { disabled: pageNumber === 1, onclick: goBack }, t("previous")),
      h("input.short", { inputmode: "numeric", value: pageNumber, "aria-label": t("page"), onchange: jump }),
      h("span.faint", {}, t("page.of", { pages: pageCount })),
      h("button.repeats", { disabled: pageNumber === pageCount, onclick: goForward }, t("next")),
    );
  }

  async function changeFilter(event) {
    const select = event.target;
    try {
      await loadPage(select.value, 0);
    } catch (error) {
      select.value = position.markFilter; // the filter of the rows that are still shown
      showError(error);
    }
  }

  await loadPage(position.markFilter, position.firstNumber);
  const filterOptions = [
    option("", t("mark.any"), position.markFilter),
    ["unmarked", ...MARKS].map((mark) => option(mark, t(`mark.${mark}`), position.markFilter)),
  ];
  const filter = field(t("show"), h("select", { onchange: changeFilter }, filterOptions));
  return { filter, body, refreshMarks };
}

function instructionCell(episode) {
  const instruction = episode.instruction || h("span.faint", {}, t("no_instruction"));
  return [instruction, episode.corrected && badge("info", t("corrected"))];
}
