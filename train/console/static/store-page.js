// The page of one store, which holds the versions of a dataset. It has three cards: one version's episodes, for the
// reviewer to mark; the build of a new version from those marks; and all the store's versions.
import { poll } from "./actions.js";
import { apiRoute, read } from "./api.js";
import { buildCard } from "./build.js";
import { versionComparison } from "./difference.js";
import { card, field, h, notice, option, pageUrl, region } from "./dom.js";
import { episodeList } from "./episode-list.js";
import { errorMessage } from "./errors.js";
import { formatCount, versionLabel } from "./format.js";
import { t } from "./language.js";
import { MARKS } from "./marks.js";
import { versionsTable } from "./store-list.js";
import { largestVersion, readableVersions } from "./versions.js";

const POLL_SECONDS = 1;

// Without `requestedId` it opens on the version with the most episodes.
export async function storePage(signal, storeName, requestedId) {
  const route = apiRoute("stores", storeName);
  const initialStore = await read(route);
  const heading = h("h1", {}, h("a", { href: pageUrl("datasets") }, t("nav.datasets")), " / ", storeName);
  const versionId = requestedId ?? largestVersion(readableVersions(initialStore))?.id;
  if (!versionId) {
    if (initialStore.error) return [heading, notice("bad", errorMessage(initialStore.error))];
    return [heading, card(t("versions"), versionsTable(initialStore))];
  }

  const markCounts = region(markCountTiles);
  const versionChoice = region((versions) => versionSelect(storeName, versions, versionId));
  const build = buildCard(initialStore, versionId, showStore);
  const allVersions = region((store) => versionsTable(store, versionId));
  const comparison = region((versions) => {
    if (versions.length < 2) return null;
    return h("details", {}, h("summary", {}, t("diff")), versionComparison(storeName, versions));
  });

  // Each region gets only the data that it draws, so that it is not redrawn when something else changes.
  function showStore(store) {
    const readable = readableVersions(store);
    const version = readable.find(({ id }) => id === versionId);
    const idsAndTags = readable.map(({ id, tags }) => ({ id, tags }));
    if (version) markCounts.show(version);
    versionChoice.show(idsAndTags);
    build.show(store, version);
    allVersions.show({ name: storeName, versions: store.versions });
    comparison.show(idsAndTags);
  }

  const episodes = await episodeList(storeName, versionId, showStore);
  showStore(initialStore);

  // The store's digest changes whenever a mark does, also if someone else set it.
  let listedDigest = initialStore.digest;
  poll(signal, POLL_SECONDS, async () => {
    const store = await read(route);
    showStore(store);
    if (store.digest !== listedDigest) await episodes.refreshMarks();
    listedDigest = store.digest;
  });

  // All notices are below the episode list, so that one appearing never moves a button from under the pointer.
  return [
    heading,
    card(t("episodes"), markCounts, h("div.row", {}, versionChoice, episodes.filter), episodes.body),
    build.element,
    card(t("versions"), allVersions, comparison),
  ];
}

// How many of a version's episodes have each mark, and how many have none.
function markCountTiles({ marks, episodes }) {
  const marked = MARKS.reduce((sum, mark) => sum + marks[mark], 0);
  const counts = { ...marks, unmarked: episodes - marked };
  const tiles = Object.entries(counts).map(([mark, count]) =>
    h(`div.tile.${mark}`, {}, h("b", {}, formatCount(count)), t(`mark.${mark}`)),
  );
  return h("div.tiles", {}, tiles);
}

function versionSelect(storeName, versions, selectedId) {
  function openVersion(event) {
    location.hash = pageUrl("datasets", storeName, event.target.value);
  }
  const options = versions.map((version) => option(version.id, versionLabel(version), selectedId));
  return field(t("version"), h("select", { onchange: openVersion }, options));
}
