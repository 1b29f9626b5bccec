// What changed from one version of a store to another.
import { act } from "./actions.js";
import { path, request } from "./api.js";
import { field, fill, h, option, table } from "./dom.js";
import { bytes, count, figure, known, t } from "./language.js";
import { versionLabel } from "./stores.js";

const value = (given) => (given == null ? "–" : typeof given === "number" ? figure(given) : typeof given === "string" ? given : JSON.stringify(given));

function kindName(kind) {
  const [what, part] = kind.split(/:(.*)/s);
  return part ? t("diff.changed", { part: known(`part.${part}`) ? t(`part.${part}`) : part }) : t(`diff.${what}`);
}

function changes(key, entries) {
  const columns = [[key, ([name]) => name, "wide"], ["diff.before", ([, [was]]) => value(was).slice(0, 200)], ["diff.after", ([, [, now]]) => value(now).slice(0, 200)]];
  return entries.length > 0 && table(columns, entries);
}

function described(found) {
  const statistics = Object.entries(found.statistics);
  const sizes = { shared: bytes(found.shared_bytes), before: bytes(found.removed_bytes), after: bytes(found.added_bytes) };
  const columns = [["episodes", ([kind]) => kindName(kind), "wide"], ["diff.count", ([, total]) => count(total)], ["diff.numbers", (row) => row[2]]];
  return [
    h("p", {}, t("diff.bytes", sizes)),
    found.episodes.length ? table(columns, found.episodes) : h("p", {}, t("diff.same_episodes")),
    changes("diff.corrections", found.corrections.map(([number, part, ...sides]) => [`${t("episode.title", { number: String(number) })} · ${t(part)}`, sides])),
    found.more_corrections > 0 && h("p.faint", {}, t("diff.more", { count: found.more_corrections })),
    changes("diff.recipe", Object.entries(found.recipe)),
    statistics.length > 0 && h("details", {}, h("summary", {}, t("diff.changed_statistics", { count: statistics.length })), h("div.scroll", {}, changes("diff.statistics", statistics))),
  ];
}

export function comparison(name, versions) {
  const choice = (chosen) => h("select", { onchange: () => fill(result) }, versions.map((version) => option(version.id, versionLabel(version), chosen.id)));
  const [before, after, result] = [choice(versions[1]), choice(versions[0]), h("div.difference")];
  const route = () => path("stores", name, before.value, "diff", after.value);
  const onsubmit = act(async () => {
    const asked = route();
    const found = await request(asked);
    if (asked === route()) fill(result, described(found));
  });
  return [h("form.row", { onsubmit }, field(t("diff.before"), before), field(t("diff.after"), after), h("button", {}, t("diff.compare"))), result];
}
