// The "New run" form. A run starts afresh, or from a checkpoint of an earlier run, which is called its origin:
//   - Continuing ("resume") takes the origin's data, model and step, and its settings wherever the user typed none.
//   - Fine-tuning ("init") takes only its model and weights.
//
// The user's choices are kept in a draft. What an origin dictates is shown in their place but not written to the draft,
// so the choices come back when the origin is deselected.
import { asyncHandler, poll } from "./actions.js";
import { read, request, sendChange } from "./api.js";
import { deviceChoice } from "./device-choice.js";
import { card, field, h, notice, option, pageUrl, region } from "./dom.js";
import { discardDraft, getDraft } from "./drafts.js";
import { errorMessage } from "./errors.js";
import { formatBytes, formatCount, versionLabel } from "./format.js";
import { t } from "./language.js";
import { parameterForm } from "./parameters.js";
import { noStoresHelp } from "./store-list.js";
import { readableVersions } from "./versions.js";

const POLL_SECONDS = 2;

// The URL may name a store and a version to select at first.
export async function newRunPage(signal, requestedStore, requestedId) {
  const [storeList, initialRuns, gpuReport, parameterList] = await Promise.all([
    read("stores"),
    read("runs"),
    request("gpus"),
    request("parameters"),
  ]);
  const versions = allVersions(storeList.stores);
  let runs = initialRuns;
  let requestBody; // `update` keeps this equal to what the form shows

  // Each key but `typed` is the `name` of a control. `deviceChoice` adds `gpus`.
  const draftKey = `new/${requestedStore}@${requestedId}`;
  const draft = getDraft(draftKey, {
    dataset: requestedId ? `${requestedStore}@${requestedId}` : undefined,
    policy: "act",
    model_size: "base",
    origin: "", // the earlier run's name, or "" for none
    checkpoint: "", // its checkpoint's step as text, or "" for the latest
    how: "resume", // or "init"
    typed: {}, // the parameters
  });
  draft.dataset ??= versions[0]?.key;

  function onChoice({ target }) {
    draft[target.name] = target.value;
    if (target.name === "origin") draft.checkpoint = "";
    update();
  }

  const datasetOptions = versions.map((version) => option(version.key, `${version.store} · ${versionLabel(version)}`));
  const datasetSelect = h("select", { name: "dataset", onchange: onChoice }, datasetOptions);
  const datasetNotes = region(describeDataset);
  const policyRadios = radioGroup("policy", ["act", "flow"], onChoice);
  const sizeRadios = radioGroup("model_size", ["base", "tiny"], onChoice);
  const modelFieldset = h("fieldset", {}, policyRadios, sizeRadios);
  const devices = deviceChoice(gpuReport, draft, update);
  const parameters = parameterForm(parameterList, draft.typed, update);
  const originSelects = region((choices) => originChoice(choices, onChoice));
  const howRadios = radioGroup("how", ["resume", "init"], onChoice);
  const obstacleNotice = region((obstacle) => obstacle && notice("bad", errorMessage(obstacle)));
  const startButton = h("button.primary.large", {}, t("start"));
  const startHint = h("span.faint");

  // Redraw the form from the draft and the latest runs.
  function update() {
    const { candidates, origin, checkpoints, step } = findOrigin(runs, draft);
    const continued = draft.how === "resume" ? origin : undefined;
    const version = continued ? versionOfRun(continued, versions) : versions.find(({ key }) => key === draft.dataset);

    datasetSelect.value = version?.key ?? "";
    datasetSelect.disabled = Boolean(continued);
    datasetNotes.show({ version, isContinuing: Boolean(continued) });
    modelFieldset.disabled = Boolean(origin);
    policyRadios.select(origin?.settings.policy ?? draft.policy);
    sizeRadios.select(origin?.settings.size ?? draft.model_size);
    originSelects.show({ candidates, checkpoints, chosenRun: draft.origin, chosenStep: draft.checkpoint });
    howRadios.hidden = !origin;
    howRadios.select(draft.how);
    obstacleNotice.show(continued?.obstacle ?? null);
    const startStep = continued ? (step ?? 0) : 0;
    const parameterValues = parameters.update(continued?.settings, startStep);

    let whyNotReady = "";
    if (draft.origin && (!step || continued?.obstacle)) whyNotReady = t("start.no_checkpoint");
    else if (!continued && !version) whyNotReady = t("start.no_dataset");
    else if (!devices.isValid()) whyNotReady = t("start.no_gpu");
    else if (!parameterValues) whyNotReady = t("start.invalid");
    startButton.disabled = whyNotReady !== "";
    startHint.textContent = whyNotReady;

    requestBody = { gpus: draft.gpus, parameters: parameterValues };
    if (!continued) {
      requestBody.store = version?.store;
      requestBody.version = version?.id;
      requestBody.policy = draft.policy;
      requestBody.size = draft.model_size;
    }
    if (origin) {
      requestBody[draft.how] = origin.name; // the key is "resume" or "init"
      requestBody.checkpoint = step;
    }
  }

  const startRun = asyncHandler(async () => {
    const { name } = await sendChange("runs", "POST", requestBody);
    form.inert = true; // it stays on the screen until the run's page has loaded, and must not start a second run
    discardDraft(draftKey);
    if (!signal.aborted) location.hash = pageUrl("runs", name);
  });
  const datasetSection =
    versions.length > 0 ? [field(t("version"), datasetSelect), datasetNotes] : noStoresHelp(storeList.folder);
  const form = h("form", { onsubmit: startRun },
    numberedCard(1, t("dataset"), datasetSection),
    numberedCard(2, t("policy"), modelFieldset),
    numberedCard(3, t("location"), devices),
    numberedCard(4, t("parameters"), parameters.element),
    numberedCard(5, t("continue"), [originSelects, howRadios, obstacleNotice]),
    h("div.row.middle", {}, startButton, startHint),
  );

  update();
  poll(signal, POLL_SECONDS, async () => {
    const [newRuns, newGpuReport] = await Promise.all([read("runs"), request("gpus")]);
    runs = newRuns;
    devices.update(newGpuReport);
    update();
  });
  return [h("h1", {}, t("nav.new")), form];
}

// The readable versions of all stores, each with its `store`'s name and a `key`, STORE@ID.
function allVersions(stores) {
  return stores.flatMap((store) =>
    readableVersions(store).map((version) => ({ ...version, store: store.name, key: `${store.name}@${version.id}` })),
  );
}

// The version that a run trains on. It is undefined if that is not listed, or if the run trains on a mixture.
function versionOfRun(run, versions) {
  if (run.refs.length !== 1) return undefined;
  return versions.find(({ key }) => run.refs[0].endsWith(`/${key}`));
}

// Returns the `candidates` for an origin, the `origin` that the draft names, its `checkpoints`, newest first, and the
// chosen one's `step`. The origin and the step are undefined if none is chosen, or if it has been deleted.
function findOrigin(runs, draft) {
  const usableRuns = runs.filter((run) => run.command === "train" && run.checkpoints.length > 0);
  const candidates = usableRuns.map((run) => ({ name: run.name, jobName: run.job_name }));
  const origin = usableRuns.find((run) => run.name === draft.origin);
  const checkpoints = origin?.checkpoints.toReversed() ?? [];
  const checkpoint =
    draft.checkpoint === "" ? checkpoints[0] : checkpoints.find(({ step }) => String(step) === draft.checkpoint);
  return { candidates, origin, checkpoints, step: checkpoint?.step };
}

function numberedCard(number, title, content) {
  return card([h("span.step", {}, formatCount(number)), title], content);
}

function describeDataset({ version, isContinuing }) {
  return [
    version && h("p.faint", {}, t("dataset.about", { ...version, size: formatBytes(version.bytes) })),
    version?.leaked && notice("warn", t("dataset.leaked", { numbers: version.leaked })),
    isContinuing && h("p.faint", {}, t("continue.fixed")),
  ];
}

// Radio buttons that are labelled with the strings "NAME.VALUE". The element's method `select(value)` ticks one.
function radioGroup(name, values, onchange) {
  const radios = values.map((value) => h("input", { type: "radio", name, value, onchange }));
  const labels = radios.map((radio) => {
    const key = `${name}.${radio.value}`;
    return h("label.choice", {}, radio, h("div", {}, h("b", {}, t(key)), h("p", {}, t(`${key}.help`))));
  });
  const element = h("div.choices", { role: "radiogroup", "aria-label": t(name) }, labels);
  element.select = (value) => {
    for (const radio of radios) radio.checked = radio.value === value;
  };
  return element;
}

// The menu of earlier runs and, once one is chosen, the menu of its checkpoints.
function originChoice({ candidates, checkpoints, chosenRun, chosenStep }, onchange) {
  if (candidates.length === 0 && !chosenRun) return h("p.faint", {}, t("continue.none"));
  const runSelect = h("select", { id: "origin", name: "origin", onchange },
    option("", t("continue.no")),
    candidates.map(({ name, jobName }) => option(name, `${jobName} (${name})`, chosenRun)),
    optionIfDeleted(chosenRun, candidates.map(({ name }) => name)),
  );
  const describe = ({ step, bytes }) => t("continue.step", { step, size: formatBytes(bytes) });
  const checkpointSelect = h("select", { id: "checkpoint", name: "checkpoint", onchange },
    checkpoints.length > 0 && option("", t("continue.latest", { checkpoint: describe(checkpoints[0]) })),
    checkpoints.map((checkpoint) => option(String(checkpoint.step), describe(checkpoint), chosenStep)),
    optionIfDeleted(chosenStep, checkpoints.map(({ step }) => String(step))),
  );
  return h("div.row", {}, field(t("run"), runSelect), chosenRun && field(t("checkpoint"), checkpointSelect));
}

// A choice that has been deleted stays in its menu and says so, so that the menu does not silently switch to another.
function optionIfDeleted(chosen, existing) {
  if (!chosen || existing.includes(chosen)) return null;
  return option(chosen, t("continue.gone", { name: chosen }), chosen);
}
