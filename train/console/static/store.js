// One store: its versions, the review of a version's episodes, and the build from the marks.
import { act, api, complain, path, poll } from "./api.js";
import { comparison } from "./difference.js";
import { address, badge, card, field, fill, h, notice, option, region, table } from "./dom.js";
import { count, t } from "./language.js";
import { KINDS, markButtons, setMarks } from "./marks.js";
import { targetNotice, versionLabel, versionsTable } from "./stores.js";

const PAGE = 25;
const views = new Map(); // the page and filter of each version's list, for coming back from an episode

export const returnTo = (id, place) => views.get(id)?.mark || views.set(id, { mark: "", offset: place - (place % PAGE) });

async function episodeList(name, id, onchange) {
  const view = views.get(id) ?? views.set(id, { mark: "", offset: 0 }).get(id);
  const body = h("div");
  const columns = [
    ["episode", (row) => h("a", { href: address("datasets", name, id, row.number) }, t("episode.title", { number: String(row.number) })), "nowrap"],
    ["frames", (row) => count(row.frames), "number"],
    ["split", (row) => badge(row.split, t(`split.${row.split}`))],
    ["instruction", (row) => row.instruction || h("span.faint", {}, t("no_instruction")), "wide text"],
    ["mark", (row) => markButtons(name, id, row.number, row.mark, onchange), "wide end"],
  ];
  const fetchPage = () => api(`${path("stores", name, id, "episodes")}?offset=${view.offset}&limit=${PAGE}${view.mark && `&mark=${view.mark}`}`);

  async function load(change) {
    Object.assign(view, change);
    const { total, episodes } = await fetchPage();
    const pages = Math.ceil(total / PAGE);
    const go = (page) => load({ offset: PAGE * (Math.min(Math.max(page, 1), Math.max(pages, 1)) - 1) });
    const page = view.offset / PAGE + 1;
    if (view.offset && !episodes.length) return go(pages);
    const approveRest = act(async () => {
      onchange(await setMarks(name, id, episodes.map((row) => row.number), "approved", true));
      await load();
    });
    const number = h("input.short", { type: "number", min: 1, max: pages, value: page, "aria-label": t("page"), onchange: act(() => go(Math.round(number.value))) });
    const pager = h("div.row.spread", {},
      h("button", { onclick: approveRest }, t("mark.rest")),
      pages > 1 && h("div.pager", {},
        h("button", { disabled: page === 1, onclick: act(() => go(page - 1)) }, t("previous")),
        number, h("span.faint", {}, t("page.of", { pages })),
        h("button", { disabled: page === pages, onclick: act(() => go(page + 1)) }, t("next")),
      ),
    );
    fill(body, total ? [table(columns, episodes), pager] : h("p.faint", {}, t("episodes.none")));
  }

  await load();
  const filters = ["", "unmarked", ...KINDS].map((kind) => option(kind, t(`mark.${kind || "any"}`), view.mark));
  const filter = h("select", { onchange: () => load({ mark: filter.value, offset: 0 }).catch(complain) }, filters);
  return { filter: field(t("show"), filter), body, load };
}

function buildProgress({ name, build }) {
  if (build?.state === "failed") return notice("bad", t("build.failed"), " ", build.error);
  if (build?.state === "built") {
    const links = [["build.open", address("datasets", name, build.id)], ["build.train", address("new", name, build.id)]];
    const said = h("span", {}, t("build.built", { id: build.id.slice(0, 12) }));
    return notice("good", said, links.map(([key, href]) => h("a.button", { href }, t(key))));
  }
  return build && notice("info", h("span", {}, t(`build.${build.state}`, build)), h("progress", { max: build.total || 1, value: build.done || null }));
}

function targetForm(store, onchange) {
  const input = h("input.short", { type: "number", min: 1, max: 1e9, step: 1, value: store.target });
  const onsubmit = act(async () => onchange(await api(path("stores", store.name, "target"), "PUT", { target: Number(input.value) || null })));
  return h("form.row", { onsubmit }, field(t("target"), input), h("button", {}, t("target.set")));
}

export async function storePage(signal, name, asked) {
  let store = await api(path("stores", name));
  const crumbs = h("h1", {}, h("a", { href: address("datasets") }, t("nav.datasets")), " / ", name);
  const readable = () => store.versions.filter((version) => !version.error);
  // The fullest version has the most episodes to review.
  const id = asked ?? readable().reduce((best, version) => (version.episodes > (best?.episodes ?? 0) ? version : best), null)?.id;
  if (!id) return [crumbs, store.error ? notice("bad", store.error) : card(t("versions"), versionsTable(store))];

  const tag = h("input", { value: "curated", required: true, pattern: "[A-Za-z0-9_][A-Za-z0-9_.\\-]{0,99}", title: t("build.tag_rule") });
  const unmarked = h("input", { type: "checkbox", onchange: () => update(store) });
  const startBuild = act(async () => update(await api(path("stores", name, id, "build"), "POST", { tag: tag.value, unmarked: unmarked.checked })));
  const submit = h("button.primary", {}, t("build"));
  const form = h("form.row", { onsubmit: startBuild }, field(t("build.tag"), tag), h("label.check", {}, unmarked, t("build.unmarked")), submit);
  const offer = ({ fuller }) =>
    fuller ? h("a.button.primary", { href: address("datasets", name, fuller) }, t("target.open")) : h("button.primary", { onclick: () => form.requestSubmit() }, t("target.build"));
  const news = region((now) => [
    now.lacking > 0 && notice("warn", t("build.lacking", { count: now.lacking })),
    targetNotice(now, offer(now)),
    buildProgress(now),
  ]);
  const versions = region((now) => versionsTable(now, id));
  const compare = region((now) => now.length > 1 && h("details", {}, h("summary", {}, t("diff")), comparison(name, now)));
  const onchange = (event) => (location.hash = address("datasets", name, event.target.value));
  const choice = region((now) => field(t("version"), h("select", { onchange }, now.map((version) => option(version.id, versionLabel(version), id)))));
  const tally = region(({ marks, episodes, layers }) => {
    const counts = { ...marks, unmarked: episodes - KINDS.reduce((sum, kind) => sum + marks[kind], 0) };
    return [
      h("div.tiles", {}, Object.entries(counts).map(([kind, total]) => h(`div.tile.${kind}`, {}, h("b", {}, count(total)), t(`mark.${kind}`)))),
      h("p.faint", {}, t("build.help"), layers.length > 0 && [" ", t("build.layers")]),
    ];
  });

  function update(now) {
    store = now;
    const version = readable().find((each) => each.id === id);
    const building = ["checking", "writing"].includes(store.build?.state);
    const lacking = version ? store.marks.approved - version.marks.approved : 0;
    const fuller = lacking > 0 && readable().find((each) => each.marks.approved > version.marks.approved)?.id;
    news.show({ name, lacking, fuller, build: store.build, ready: store.ready && !building, marks: store.marks, target: store.target });
    versions.show({ name, versions: store.versions });
    [compare, choice].forEach((part) => part.show(readable().map((each) => ({ id: each.id, tags: each.tags }))));
    if (version) tally.show(version);
    submit.disabled = building || !version || !(unmarked.checked || version.marks.approved);
  }

  const list = await episodeList(name, id, update);
  update(store);
  poll(signal, 1, async () => {
    const [before, now] = [store, await api(path("stores", name))];
    if (store !== before) return; // a mark was made meanwhile, so this answer may be the older one
    update(now);
    if (now.digest !== before.digest) await list.load();
  });
  return [
    crumbs,
    card(t("versions"), versions, compare),
    card(t("build.title"), tally, h("div.row.spread", {}, form, targetForm(store, update)), news),
    card(t("episodes"), h("div.row", {}, choice, list.filter), list.body),
  ];
}
