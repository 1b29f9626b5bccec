// The form for a new run. The draft holds what was chosen, and an earlier run covers parts of it without changing them.
import { act, explainedError, poll } from "./actions.js";
import { change, read, request } from "./api.js";
import { address, card, field, h, notice, option, region } from "./dom.js";
import { discardDraft, draftOf } from "./drafts.js";
import { bytes, count, t } from "./language.js";
import { locationChoice } from "./location.js";
import { parameterForm } from "./parameters.js";
import { howToMakeOne, versionLabel } from "./stores.js";

function radios(name, values, onchange) {
  const choice = (value) =>
    h("label.choice", {},
      h("input", { type: "radio", name, value, onchange }),
      h("div", {}, h("b", {}, t(`${name}.${value}`)), h("p", {}, t(`${name}.${value}.help`))),
    );
  return h("div.choices", { role: "radiogroup", "aria-label": t(name) }, values.map(choice));
}

function originChoice({ runs, origin, checkpoints, checkpoint }, onchange) {
  if (!runs.length && !origin) return h("p.faint", {}, t("continue.none"));
  const label = ({ step, bytes: size }) => t("continue.step", { step, size: bytes(size) });
  const select = (name, options) => h("select", { id: name, name, onchange }, options);
  const gone = (value, known) => value && !known.includes(value) && option(value, t("continue.gone", { name: value }), value);
  const steps = [
    checkpoints.length > 0 && option("", t("continue.latest", { checkpoint: label(checkpoints[0]) })),
    checkpoints.map((each) => option(String(each.step), label(each), checkpoint)),
    gone(checkpoint, checkpoints.map((each) => String(each.step))),
  ];
  const names = [option("", t("continue.no")), runs.map(([name, job]) => option(name, `${job} (${name})`, origin)), gone(origin, runs.map(([name]) => name))];
  return h("div.row", {}, field(t("run"), select("origin", names)), origin && field(t("checkpoint"), select("checkpoint", steps)));
}

export async function newRunPage(signal, askedStore, askedId) {
  let [{ folder, stores }, runs, gpus, described] = await Promise.all([read("stores"), read("runs"), request("gpus"), request("parameters")]);
  const versions = stores.flatMap((store) =>
    store.versions.filter((version) => !version.error).map((version) => ({ ...version, store: store.name, key: `${store.name}@${version.id}` })),
  );
  const draftKey = `new/${askedStore}@${askedId}`;
  const first = askedId ? `${askedStore}@${askedId}` : undefined;
  const draft = draftOf(draftKey, { dataset: first, policy: "act", model_size: "base", origin: "", checkpoint: "", how: "resume", typed: {} });
  draft.dataset ??= versions[0]?.key;
  let toSend; // exactly what the form shows

  function choose({ target }) {
    draft[target.name] = target.value;
    if (target.name === "origin") draft.checkpoint = "";
    update();
  }

  const dataset = h("select", { name: "dataset", onchange: choose }, versions.map((version) => option(version.key, `${version.store} · ${versionLabel(version)}`)));
  const about = region(({ version, isFixed }) => [
    version && h("p.faint", {}, t("dataset.about", { ...version, size: bytes(version.bytes) })),
    version?.leaked && notice("warn", t("dataset.leaked", { numbers: version.leaked })),
    isFixed && h("p.faint", {}, t("continue.fixed")),
  ]);
  const model = h("fieldset", {}, radios("policy", ["act", "flow"], choose), radios("model_size", ["base", "tiny"], choose));
  const place = locationChoice(gpus, draft, update);
  const parameters = parameterForm(described, draft.typed, update);
  const origin = region((now) => originChoice(now, choose));
  const how = radios("how", ["resume", "init"], choose);
  const obstacle = region((now) => now && notice("bad", explainedError(now)));
  const start = h("button.primary.large", {}, t("start"));
  const hint = h("span.faint");

  function check(name, value) {
    form.querySelectorAll(`[name=${name}]`).forEach((radio) => (radio.checked = radio.value === value));
  }

  function update() {
    const earlier = runs.filter((run) => run.command === "train" && run.checkpoints.length);
    const run = earlier.find((each) => each.name === draft.origin);
    const resumed = draft.how === "resume" ? run : undefined;
    const checkpoints = run?.checkpoints.toReversed() ?? [];
    const step = checkpoints.find((each) => !draft.checkpoint || String(each.step) === draft.checkpoint)?.step;
    const version = versions.find(({ key }) => (resumed ? resumed.refs.length === 1 && resumed.refs[0].endsWith(`/${key}`) : key === draft.dataset));

    origin.show({ runs: earlier.map((each) => [each.name, each.job_name]), origin: draft.origin, checkpoints, checkpoint: draft.checkpoint });
    obstacle.show(resumed?.obstacle ?? null);
    about.show({ version, isFixed: Boolean(resumed) });
    dataset.value = version?.key ?? "";
    dataset.disabled = Boolean(resumed);
    model.disabled = Boolean(run);
    how.hidden = !run;
    check("policy", run?.settings.policy ?? draft.policy);
    check("model_size", run?.settings.size ?? draft.model_size);
    check("how", draft.how);

    const values = parameters.update(resumed?.settings, (resumed && step) || 0);
    const wants = { no_checkpoint: draft.origin && (!step || resumed?.obstacle), no_dataset: !resumed && !version, no_gpu: !place.isReady(), invalid: !values };
    const wanted = Object.keys(wants).find((key) => wants[key]);
    start.disabled = Boolean(wanted);
    hint.textContent = wanted ? t(`start.${wanted}`) : "";
    const data = !resumed && { store: version?.store, version: version?.id, policy: draft.policy, size: draft.model_size };
    toSend = { ...data, ...(run && { [draft.how]: run.name, checkpoint: step }), gpus: draft.gpus, parameters: values };
  }

  const onsubmit = act(async () => {
    const { name } = await change("runs", "POST", toSend);
    form.inert = true; // it stays on the screen until the run's page has loaded
    discardDraft(draftKey);
    if (!signal.aborted) location.hash = address("runs", name);
  });
  const sections = [
    ["dataset", versions.length ? [field(t("version"), dataset), about] : howToMakeOne(folder)],
    ["policy", model],
    ["location", place],
    ["parameters", parameters.element],
    ["continue", [origin, how, obstacle]],
  ];
  const numbered = ([key, content], index) => card([h("span.step", {}, count(index + 1)), t(key)], content);
  const form = h("form", { onsubmit }, sections.map(numbered), h("div.row.middle", {}, start, hint));
  update();
  poll(signal, 2, async () => {
    [runs, gpus] = await Promise.all([read("runs"), request("gpus")]);
    place.update(gpus);
    update();
  });
  return [h("h1", {}, t("nav.new")), form];
}
