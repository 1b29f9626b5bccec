// A version's episodes, a page at a time. Rows move only when another page is asked for, and never by a mark.
import { act, complain } from "./actions.js";
import { path, read } from "./api.js";
import { address, badge, field, fill, h, option, table } from "./dom.js";
import { draftOf } from "./drafts.js";
import { count, t, wholeNumber } from "./language.js";
import { KINDS, markButtons, setMarks } from "./marks.js";

const PAGE = 25;

// The list's filter and its first episode, for coming back to it.
const viewOf = (id) => draftOf(`list/${id}`, { mark: "", first: 0, shown: [] });

export function returnTo(id, number) {
  if (!viewOf(id).shown.includes(number)) viewOf(id).first = number;
}

export async function episodeList(name, id, onchange) {
  const view = viewOf(id);
  const body = h("div");
  let buttons = new Map();
  let latest;

  const link = ({ number }) =>
    h("a", { href: address("datasets", name, id, number, ...(view.mark ? [view.mark] : [])) }, t("episode.title", { number: String(number) }));
  const columns = [
    ["episode", link, "nowrap"],
    ["frames", (row) => count(row.frames), "number"],
    ["split", (row) => badge(row.split, t(`split.${row.split}`))],
    ["instruction", (row) => [row.instruction || h("span.faint", {}, t("no_instruction")), row.corrected && badge("info", t("corrected"))], "wide text"],
    ["mark", (row) => buttons.get(row.number), "wide end"],
  ];

  async function refreshMarks() {
    const shown = [...buttons];
    if (!shown.length) return;
    const marks = await read(`${path("stores", name, id, "marks")}?${shown.map(([number]) => `episode=${number}`).join("&")}`);
    shown.forEach(([, own], place) => own.show(marks[place]));
  }

  function pager({ total, offset }) {
    const { mark, shown } = view;
    const page = Math.ceil(offset / PAGE) + 1;
    const pages = page + Math.ceil((total - offset - shown.length) / PAGE);
    const jump = act(() => load(mark, 0, PAGE * (Math.max(Math.min(wholeNumber(number.value) ?? page, pages), 1) - 1)));
    const number = h("input.short", { inputmode: "numeric", value: page, "aria-label": t("page"), onchange: jump });
    const approveRest = act(async () => {
      onchange(await setMarks(name, id, shown, "approved", true));
      await refreshMarks();
    });
    return h("div.row.spread", {},
      h("button", { onclick: approveRest }, t("mark.rest")),
      pages > 1 && h("div.pager", {},
        h("button.repeats", { disabled: page === 1, onclick: act(() => load(mark, shown[0], -PAGE)) }, t("previous")),
        number, h("span.faint", {}, t("page.of", { pages })),
        h("button.repeats", { disabled: page === pages, onclick: act(() => load(mark, shown.at(-1) + 1)) }, t("next")),
      ),
    );
  }

  async function load(mark, first, offset = 0) {
    const own = (latest = read(`${path("stores", name, id, "episodes")}?first=${first}&offset=${offset}&limit=${PAGE}${mark && `&mark=${mark}`}`));
    const found = await own;
    if (own !== latest) return;
    const shown = found.episodes.map((row) => row.number);
    Object.assign(view, { mark, shown, first: shown[0] ?? 0 });
    buttons = new Map(found.episodes.map((row) => [row.number, markButtons(name, id, row.number, row.mark, onchange)]));
    fill(body, found.total ? [table(columns, found.episodes), pager(found)] : h("p.faint", {}, t("episodes.none")));
  }

  function chooseFilter() {
    load(filter.value, 0).catch((error) => {
      filter.value = view.mark;
      complain(error);
    });
  }

  await load(view.mark, view.first);
  const filters = ["", "unmarked", ...KINDS].map((kind) => option(kind, t(`mark.${kind || "any"}`), view.mark));
  const filter = h("select", { onchange: chooseFilter }, filters);
  return { filter: field(t("show"), filter), body, refreshMarks };
}
