// The page that lists all stores, and the parts of it that other pages use too. A store holds the versions of one
// dataset. Its target is how many approved episodes the reviewer wants to collect.
import { poll } from "./actions.js";
import { read } from "./api.js";
import { badge, card, h, notice, pageUrl, region, table } from "./dom.js";
import { errorMessage } from "./errors.js";
import { NO_VALUE, formatBytes, formatCount, formatDate, formatNumber, shortId } from "./format.js";
import { t } from "./language.js";

const POLL_SECONDS = 3;

export async function storeListPage(signal) {
  const list = region(({ folder, stores }) => {
    return stores.length > 0 ? stores.map(storeCard) : card(null, noStoresHelp(folder));
  });
  const refresh = async () => list.show(await read("stores"));
  await refresh();
  poll(signal, POLL_SECONDS, refresh);
  return [h("h1", {}, t("nav.datasets")), list];
}

function storeCard(store) {
  const href = pageUrl("datasets", store.name);
  return card(
    h("a", { href }, store.name),
    store.error ? notice("bad", errorMessage(store.error)) : versionsTable(store),
    targetProgress(store),
    targetReachedNotice(store, h("a.button.primary", { href }, t("target.open"))),
  );
}

// Shows the command that builds a first store in `folder`.
export function noStoresHelp(folder) {
  const command = `roboshard build path/to/dataset ${shellQuote(`${folder}/my-robot`)}`;
  return h("div.empty", {}, h("h3", {}, t("stores.none")), h("p", {}, t("stores.how")), h("pre", {}, command));
}

function shellQuote(text) {
  if (/^[\w./-]+$/.test(text)) return text;
  return `'${text.replaceAll("'", "'\\''")}'`;
}

// A version's abbreviated id, with the full id as its tooltip.
export const versionIdCode = (versionId) => h("code", { title: versionId }, shortId(versionId));

export function versionsTable(store, highlightedId) {
  function nameCell(version) {
    const id = versionIdCode(version.id);
    const tags = version.tags.map((tag) => badge("tag", tag));
    if (version.error) return [id, tags, h("div.bad-text", {}, errorMessage(version.error))];
    return [h("a", { href: pageUrl("datasets", store.name, version.id) }, id), tags];
  }
  // A version that cannot be read has only its id, its tags and its date.
  const ifReadable = (cell) => (version) => (version.error ? NO_VALUE : cell(version));
  const columns = [
    { heading: "version", cell: nameCell, className: "wide" },
    { heading: "episodes", cell: ifReadable((version) => formatCount(version.episodes)), className: "number" },
    { heading: "frames", cell: ifReadable((version) => formatCount(version.frames)), className: "number" },
    { heading: "fps", cell: ifReadable((version) => formatNumber(version.fps)), className: "number" },
    { heading: "size", cell: ifReadable((version) => formatBytes(version.bytes)), className: "number" },
    { heading: "source_format", cell: ifReadable((version) => version.source_format) },
    { heading: "created", cell: (version) => formatDate(version.created) },
  ];
  return table(columns, store.versions, (version) => (version.id === highlightedId ? "chosen" : null));
}

// A bar of the approved episodes, or null if the store has no target.
export function targetProgress({ marks, target }) {
  if (!target) return null;
  const bar = h("progress", { max: target, value: marks.approved });
  return h("div.steps.target", {}, bar, t("target.progress", { approved: marks.approved, target }));
}

// A notice with `button` in it if the store is ready to be built, because its target is reached. Otherwise null.
export function targetReachedNotice({ ready, marks, target }, button) {
  if (!ready) return null;
  return notice("good", h("span", {}, t("target.reached", { approved: marks.approved, target })), button);
}
