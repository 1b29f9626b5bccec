// One store: the review of a version's episodes, the build from the marks, and its versions.
import { act, explained, explainedError, poll } from "./actions.js";
import { change, path, read } from "./api.js";
import { comparison } from "./difference.js";
import { address, card, field, h, notice, option, region } from "./dom.js";
import { draftInput, draftOf } from "./drafts.js";
import { episodeList } from "./episode-list.js";
import { count, t, wholeNumber } from "./language.js";
import { KINDS } from "./marks.js";
import { targetNotice, targetProgress, versionLabel, versionsTable } from "./stores.js";

// The one with the most episodes to review. Among equals it is one of the recording, on which any mark can still be undone.
const fullest = (versions) => versions.toSorted((a, b) => b.episodes - a.episodes || a.derived - b.derived)[0];

function buildProgress({ name, build }) {
  if (build?.state === "failed") return notice("bad", explained("build.failed", build.error));
  if (build?.state === "built") {
    const links = [["build.open", address("datasets", name, build.id)], ["build.train", address("new", name, build.id)]];
    const said = h("span", {}, t("build.built", { id: build.id.slice(0, 12) }));
    return notice("good", said, links.map(([key, href]) => h("a.button", { href }, t(key))));
  }
  return build && notice("info", h("span", {}, t(`build.${build.state}`, build)), h("progress", { max: build.total || 1, value: build.done || null }));
}

// The store's marks of a kind that this version has no episode for, and a version that has more of them.
function lacking(store, version, kind) {
  const missing = store.marks[kind] - version.marks[kind];
  const fuller = fullest(store.versions.filter((other) => other.marks?.[kind] > version.marks[kind]));
  return missing > 0 && { kind, missing, href: fuller && address("datasets", store.name, fuller.id) };
}

const lackingNotice = ({ kind, missing, href }) =>
  notice("warn", h("span", {}, t(`build.lacking.${kind}`, { count: missing })), href && h("a.button", { href }, t("build.fuller")));

function tiles({ marks, episodes }) {
  const counts = { ...marks, unmarked: episodes - KINDS.reduce((sum, kind) => sum + marks[kind], 0) };
  return h("div.tiles", {}, Object.entries(counts).map(([kind, total]) => h(`div.tile.${kind}`, {}, h("b", {}, count(total)), t(`mark.${kind}`))));
}

function targetForm(store, draft, onchange) {
  const isValid = () => !input.value.trim() || wholeNumber(input.value) > 0;
  const check = () => input.setCustomValidity(isValid() ? "" : t("check.number", { low: 1, high: 1e9 }));
  const input = draftInput(draft, "target", { class: "short", inputmode: "numeric" }, store.target ?? "", check);
  const onsubmit = act(async () => {
    onchange(await change(path("stores", store.name, "target"), "PUT", { target: wholeNumber(input.value) }));
    delete draft.target;
  });
  check();
  return h("form.row", { onsubmit }, field(t("target"), input), h("button", {}, t("target.set")));
}

export async function storePage(signal, name, asked) {
  let store = await read(path("stores", name));
  const crumbs = h("h1", {}, h("a", { href: address("datasets") }, t("nav.datasets")), " / ", name);
  const readable = () => store.versions.filter((version) => !version.error);
  const id = asked ?? fullest(readable())?.id;
  if (!id) return [crumbs, store.error ? notice("bad", explainedError(store.error)) : card(t("versions"), versionsTable(store))];

  const draft = draftOf(`store/${name}`, {});
  const tag = draftInput(draft, "tag", { required: true, pattern: "[A-Za-z0-9_][A-Za-z0-9_.\\-]{0,99}", title: t("build.tag_rule") }, "curated");
  const unmarked = draftInput(draft, "unmarked", { type: "checkbox" }, false, () => update(store));
  const startBuild = act(async () => update(await change(path("stores", name, id, "build"), "POST", { tag: tag.value, unmarked: unmarked.checked })));
  const submit = h("button.primary", {}, t("build"));
  const form = h("form.row", { onsubmit: startBuild }, field(t("build.tag"), tag), h("label.check", {}, unmarked, t("build.unmarked")), submit);
  const help = region(({ layers, derived }) => h("p.faint", {}, [t("build.help"), derived && t("build.derived"), layers.length && t("build.layers")].filter(Boolean).join(" ")));
  const news = region((now) => [
    now.lacks.map(lackingNotice),
    targetNotice(now, !now.lacks.length && h("button.primary", { onclick: () => form.requestSubmit() }, t("target.build"))),
    buildProgress(now),
  ]);
  const versions = region((now) => versionsTable(now, id));
  const compare = region((now) => now.length > 1 && h("details", {}, h("summary", {}, t("diff")), comparison(name, now)));
  const onchange = (event) => (location.hash = address("datasets", name, event.target.value));
  const choice = region((now) => field(t("version"), h("select", { onchange }, now.map((version) => option(version.id, versionLabel(version), id)))));
  const [tally, progress] = [region(tiles), region(targetProgress)];

  function update(now) {
    store = now;
    const { marks, target, build } = store;
    const version = readable().find((each) => each.id === id);
    const building = ["checking", "writing"].includes(build?.state);
    const lacks = version ? ["approved", "held_out"].map((kind) => lacking(store, version, kind)).filter(Boolean) : [];
    news.show({ name, lacks, build, ready: store.ready && !building, marks, target });
    progress.show({ marks, target });
    versions.show({ name, versions: store.versions });
    [compare, choice].forEach((part) => part.show(readable().map((each) => ({ id: each.id, tags: each.tags }))));
    if (version) [tally, help].forEach((part) => part.show(version));
    submit.disabled = building || !version || !(unmarked.checked || version.marks.approved);
  }

  let listed = store.digest; // of the marks that the rows show
  const list = await episodeList(name, id, update);
  update(store);
  poll(signal, 1, async () => {
    update(await read(path("stores", name)));
    const { digest } = store;
    if (digest !== listed) await list.refreshMarks();
    listed = digest;
  });
  // Whatever comes and goes is below the list, so that it never moves a mark's button from under the pointer.
  return [
    crumbs,
    card(t("episodes"), tally, h("div.row", {}, choice, list.filter), list.body),
    card(t("build.title"), help, h("div.row.spread", {}, form, targetForm(store, draft, update)), progress, news),
    card(t("versions"), versions, compare),
  ];
}
