// The "Build from marks" card of a store's page. It starts a build of a new version from the reviewer's marks and shows
// its progress. It also sets the store's target: how many approved episodes the reviewer wants to collect.
import { asyncHandler } from "./actions.js";
import { apiRoute, sendChange } from "./api.js";
import { card, field, h, notice, pageUrl, region } from "./dom.js";
import { draftInput, getDraft } from "./drafts.js";
import { messageWithDetail } from "./errors.js";
import { parseWholeNumber, shortId } from "./format.js";
import { t } from "./language.js";
import { targetProgress, targetReachedNotice } from "./store-list.js";
import { largestVersion, readableVersions } from "./versions.js";

const TAG_PATTERN = "[A-Za-z0-9_][A-Za-z0-9_.\\-]{0,99}";
const MAX_TARGET = 1e9;

// A build takes its episodes from the version `baseId`. `onStoreChanged(store)` is called with the server's answer to
// each change. Returns { element, show }. Call `show(store, base)` with each new description of the store and of that
// version, which is undefined if it cannot be read.
export function buildCard(initialStore, baseId, onStoreChanged) {
  const storeName = initialStore.name;
  const draft = getDraft(`store/${storeName}`, {});
  let base;
  let isBuilding = false;

  const tagRules = { required: true, pattern: TAG_PATTERN, title: t("build.tag_rule") };
  const tagInput = draftInput(draft, "tag", tagRules, { fallback: "curated" });
  const unmarkedBox = draftInput(draft, "unmarked", { type: "checkbox" }, { fallback: false, onChange: updateButton });
  const buildButton = h("button.primary", {}, t("build"));
  const startBuild = asyncHandler(async () => {
    const body = { tag: tagInput.value, unmarked: unmarkedBox.checked };
    onStoreChanged(await sendChange(apiRoute("stores", storeName, baseId, "build"), "POST", body));
  });
  const buildForm = h("form.row", { onsubmit: startBuild },
    field(t("build.tag"), tagInput),
    h("label.check", {}, unmarkedBox, t("build.unmarked")),
    buildButton,
  );

  const help = region(helpText);
  const progress = region(targetProgress);
  const notices = region(({ shortfalls, build, ready, marks, target }) => {
    const buildNowButton = h("button.primary", { onclick: () => buildForm.requestSubmit() }, t("target.build"));
    return [
      shortfalls.map(shortfallNotice),
      targetReachedNotice({ ready, marks, target }, shortfalls.length === 0 && buildNowButton),
      build && buildStatusNotice(storeName, build),
    ];
  });

  function updateButton() {
    const hasEpisodesToTake = base && (unmarkedBox.checked || base.marks.approved > 0);
    buildButton.disabled = isBuilding || !hasEpisodesToTake;
  }

  function show(store, baseVersion) {
    const { build, marks, target } = store;
    base = baseVersion;
    isBuilding = ["checking", "writing"].includes(build?.state);
    const shortfalls = base ? findShortfalls(store, base) : [];
    if (base) help.show(base);
    progress.show({ marks, target });
    notices.show({ shortfalls, build, ready: store.ready && !isBuilding, marks, target });
    updateButton();
  }

  const forms = h("div.row.spread", {}, buildForm, targetForm(initialStore, draft, onStoreChanged));
  return { element: card(t("build.title"), help, forms, progress, notices), show };
}

function helpText(base) {
  const sentences = [t("build.help")];
  if (base.derived) sentences.push(t("build.derived"));
  if (base.layers.length > 0) sentences.push(t("build.layers"));
  return h("p.faint", {}, sentences.join(" "));
}

// Saving it empty removes the target.
function targetForm(store, draft, onStoreChanged) {
  const attributes = { class: "short", inputmode: "numeric" };
  const input = draftInput(draft, "target", attributes, { fallback: store.target ?? "", onChange: validate });
  function validate() {
    const isValid = input.value.trim() === "" || parseWholeNumber(input.value) > 0;
    input.setCustomValidity(isValid ? "" : t("check.number", { low: 1, high: MAX_TARGET }));
  }
  const save = asyncHandler(async () => {
    const body = { target: parseWholeNumber(input.value) };
    onStoreChanged(await sendChange(apiRoute("stores", store.name, "target"), "PUT", body));
    delete draft.target;
  });
  validate();
  return h("form.row", { onsubmit: save }, field(t("target"), input), h("button", {}, t("target.set")));
}

// Marks belong to the store, so `base` may lack some approved or held-out episodes, and a build from it would too. For
// each such mark, this gives how many episodes are missing, and a link to a version that has more of them, if any does.
function findShortfalls(store, base) {
  const shortfalls = [];
  for (const mark of ["approved", "held_out"]) {
    const missing = store.marks[mark] - base.marks[mark];
    if (missing <= 0) continue;
    const better = largestVersion(readableVersions(store).filter((other) => other.marks[mark] > base.marks[mark]));
    shortfalls.push({ mark, missing, href: better && pageUrl("datasets", store.name, better.id) });
  }
  return shortfalls;
}

function shortfallNotice({ mark, missing, href }) {
  const text = h("span", {}, t(`build.lacking.${mark}`, { count: missing }));
  return notice("warn", text, href && h("a.button", { href }, t("build.fuller")));
}

function buildStatusNotice(storeName, build) {
  if (build.state === "failed") return notice("bad", messageWithDetail("build.failed", build.error));
  if (build.state === "built") {
    return notice("good",
      h("span", {}, t("build.built", { id: shortId(build.id) })),
      h("a.button", { href: pageUrl("datasets", storeName, build.id) }, t("build.open")),
      h("a.button", { href: pageUrl("new", storeName, build.id) }, t("build.train")),
    );
  }
  // Until something is done the bar has no value, and the browser animates it.
  const bar = h("progress", { max: build.total || 1, value: build.done || null });
  return notice("info", h("span", {}, t(`build.${build.state}`, { done: build.done, total: build.total })), bar);
}
