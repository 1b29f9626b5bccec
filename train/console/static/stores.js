// The list of stores, and the parts of it that other pages share.
import { explainedError, poll } from "./actions.js";
import { read } from "./api.js";
import { address, badge, card, h, notice, region, shortId, table } from "./dom.js";
import { bytes, count, date, figure, t } from "./language.js";

const quoted = (text) => (/^[\w./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

export const versionLabel = (version) => [version.id.slice(0, 12), ...version.tags].join(" · ");

export function howToMakeOne(folder) {
  const commands = `roboshard build path/to/dataset ${quoted(`${folder}/my-robot`)}`;
  return h("div.empty", {}, h("h3", {}, t("stores.none")), h("p", {}, t("stores.how")), h("pre", {}, commands));
}

export function versionsTable(store, chosen) {
  const known = (cell) => (version) => (version.error ? "–" : cell(version));
  const name = (version) => [
    version.error ? shortId(version.id) : h("a", { href: address("datasets", store.name, version.id) }, shortId(version.id)),
    version.tags.map((tag) => badge("tag", tag)),
    version.error && h("div.bad-text", {}, explainedError(version.error)),
  ];
  const columns = [
    ["version", name, "wide"],
    ["episodes", known((version) => count(version.episodes)), "number"],
    ["frames", known((version) => count(version.frames)), "number"],
    ["fps", known((version) => figure(version.fps)), "number"],
    ["size", known((version) => bytes(version.bytes)), "number"],
    ["source_format", known((version) => version.source_format)],
    ["created", (version) => date(version.created)],
  ];
  return table(columns, store.versions, (version) => version.id === chosen && "chosen");
}

export const targetProgress = ({ marks, target }) =>
  target && h("div.steps.target", {}, h("progress", { max: target, value: marks.approved }), t("target.progress", { approved: marks.approved, target }));

export const targetNotice = (store, offer) =>
  store.ready && notice("good", h("span", {}, t("target.reached", { approved: store.marks.approved, target: store.target })), offer);

function storeCard(store) {
  const href = address("datasets", store.name);
  return card(
    h("a", { href }, store.name),
    store.error ? notice("bad", explainedError(store.error)) : versionsTable(store),
    targetProgress(store),
    targetNotice(store, h("a.button.primary", { href }, t("target.open"))),
  );
}

export async function storesPage(signal) {
  const list = region(({ folder, stores }) => (stores.length ? stores.map(storeCard) : card(null, howToMakeOne(folder))));
  const refresh = async () => list.show(await read("stores"));
  await refresh();
  poll(signal, 3, refresh);
  return [h("h1", {}, t("nav.datasets")), list];
}
