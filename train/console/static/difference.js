// "Compare two versions" on a store's page: a form to choose the versions, and tables of what changed between them.
import { asyncHandler } from "./actions.js";
import { apiRoute, request } from "./api.js";
import { field, h, option, setChildren, table } from "./dom.js";
import { NO_VALUE, episodeTitle, formatBytes, formatCount, formatNumber, versionLabel } from "./format.js";
import { hasString, t } from "./language.js";

const MAX_VALUE_LENGTH = 200; // characters

// `versions` has at least two { id, tags }, newest first. The two newest are selected to begin with.
export function versionComparison(storeName, versions) {
  const result = h("div.difference");
  function versionSelect(selected) {
    const options = versions.map((version) => option(version.id, versionLabel(version), selected.id));
    return h("select", { onchange: () => result.replaceChildren() }, options);
  }
  const beforeSelect = versionSelect(versions[1]);
  const afterSelect = versionSelect(versions[0]);
  const selectedRoute = () => apiRoute("stores", storeName, beforeSelect.value, "diff", afterSelect.value);

  const compare = asyncHandler(async () => {
    const route = selectedRoute();
    const difference = await request(route);
    const isStillSelected = route === selectedRoute();
    if (isStillSelected) setChildren(result, differenceTables(difference));
  });
  const form = h("form.row", { onsubmit: compare },
    field(t("diff.before"), beforeSelect),
    field(t("diff.after"), afterSelect),
    h("button", {}, t("diff.compare")),
  );
  return [form, result];
}

function differenceTables(difference) {
  const sizes = {
    shared: formatBytes(difference.shared_bytes),
    before: formatBytes(difference.removed_bytes),
    after: formatBytes(difference.added_bytes),
  };
  const corrections = difference.corrections.map(([number, part, before, after]) => {
    return { name: `${episodeTitle(number)} · ${t(part)}`, before, after };
  });
  const statistics = toChanges(difference.statistics);
  return [
    h("p", {}, t("diff.bytes", sizes)),
    episodesTable(difference.episodes),
    changesTable("diff.corrections", corrections),
    difference.more_corrections > 0 && h("p.faint", {}, t("diff.more", { count: difference.more_corrections })),
    changesTable("diff.recipe", toChanges(difference.recipe)),
    statistics.length > 0 && h("details", {},
      h("summary", {}, t("diff.changed_statistics", { count: statistics.length })),
      h("div.scroll", {}, changesTable("diff.statistics", statistics)),
    ),
  ];
}

// Each row is [kind of change, how many episodes, their numbers as text].
function episodesTable(rows) {
  if (rows.length === 0) return h("p", {}, t("diff.same_episodes"));
  const columns = [
    { heading: "episodes", cell: (group) => changeKindLabel(group.kind), className: "wide" },
    { heading: "diff.count", cell: (group) => formatCount(group.count) },
    { heading: "diff.numbers", cell: (group) => group.numbers },
  ];
  return table(columns, rows.map(([kind, count, numbers]) => ({ kind, count, numbers })));
}

// `kind` is "added", "removed", "to_val", "to_train" or "changed:PART". A part that the dataset itself named, such as
// an extra column, has no translation.
function changeKindLabel(kind) {
  if (!kind.startsWith("changed:")) return t(`diff.${kind}`);
  const part = kind.slice("changed:".length);
  return t("diff.changed", { part: hasString(`part.${part}`) ? t(`part.${part}`) : part });
}

// From { name: [before, after] } to a list of { name, before, after }.
function toChanges(pairsByName) {
  return Object.entries(pairsByName).map(([name, [before, after]]) => ({ name, before, after }));
}

function changesTable(heading, changes) {
  if (changes.length === 0) return null;
  const columns = [
    { heading, cell: (change) => change.name, className: "wide" },
    { heading: "diff.before", cell: (change) => formatValue(change.before) },
    { heading: "diff.after", cell: (change) => formatValue(change.after) },
  ];
  return table(columns, changes);
}

function formatValue(value) {
  if (value == null) return NO_VALUE;
  if (typeof value === "number") return formatNumber(value);
  const text = typeof value === "string" ? value : JSON.stringify(value);
  return text.slice(0, MAX_VALUE_LENGTH);
}
