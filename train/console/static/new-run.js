// The form for a new run.
import { act, api, poll } from "./api.js";
import { address, card, field, fill, h, notice, option } from "./dom.js";
import { bytes, count, t } from "./language.js";
import { locationChoice } from "./location.js";
import { parameterForm } from "./parameters.js";
import { howToMakeOne, versionLabel } from "./stores.js";

function radios(name, values, onchange) {
  const choice = (value, place) =>
    h("label.choice", {},
      h("input", { type: "radio", name, value, checked: !place, onchange }),
      h("div", {}, h("b", {}, t(`${name}.${value}`)), h("p", {}, t(`${name}.${value}.help`))),
    );
  return h("div.choices", { role: "radiogroup", "aria-label": t(name) }, values.map(choice));
}

export async function newRunPage(signal, askedStore, askedId) {
  const [{ folder, stores }, runs, gpus, described] = await Promise.all(["stores", "runs", "gpus", "parameters"].map((route) => api(route)));
  const versions = stores.flatMap((store) => store.versions.filter((version) => !version.error).map((version) => ({ ...version, store: store.name })));
  const earlier = runs.filter((run) => run.command === "train" && run.checkpoints.length);
  const asked = Math.max(0, versions.findIndex((version) => version.store === askedStore && version.id === askedId));

  const dataset = h("select", { onchange: update }, versions.map((version, place) => option(place, `${version.store} · ${versionLabel(version)}`, asked)));
  const about = h("div");
  const model = h("fieldset", {}, radios("policy", ["act", "flow"], update), radios("model_size", ["base", "tiny"], update));
  const place = locationChoice(gpus);
  const parameters = parameterForm(described, update);
  const origin = h("select", { onchange: follow }, option("", t("continue.no")), earlier.map((run) => option(run.name, `${run.job_name} (${run.name})`)));
  const checkpoint = h("select", { onchange: update });
  const checkpointField = field(t("checkpoint"), checkpoint);
  const start = h("button.primary.large", {}, t("start"));
  const hint = h("span.faint");
  const resumed = () => earlier.find((run) => run.name === origin.value);

  function follow() {
    const run = resumed();
    const listed = (run?.checkpoints ?? []).toReversed();
    const label = ({ step, bytes: size }) => t("continue.step", { step, size: bytes(size) });
    fill(checkpoint, run && option("", t("continue.latest", { checkpoint: label(listed[0]) })), listed.map((each) => option(each.step, label(each))));
    if (run) {
      form.elements.policy.value = run.settings.policy;
      form.elements.model_size.value = run.settings.size;
      dataset.value = versions.findIndex((version) => run.refs[0].endsWith(`/${version.store}@${version.id}`));
    } else if (!dataset.value) dataset.value = asked;
    parameters.follow(run);
    update();
  }

  function update() {
    const [run, version] = [resumed(), versions[dataset.value]];
    dataset.disabled = model.disabled = Boolean(run);
    checkpointField.hidden = !run;
    fill(about,
      version && h("p.faint", {}, t("dataset.about", { ...version, size: bytes(version.bytes) })),
      version?.leaked && notice("warn", t("dataset.leaked", { numbers: version.leaked })),
      run && h("p.faint", {}, t("continue.fixed")),
    );
    const valid = parameters.check(run ? Number(checkpoint.value || run.checkpoints.at(-1).step) : 0);
    start.disabled = !valid || !(run || version);
    hint.textContent = start.disabled ? t(valid ? "start.no_dataset" : "start.invalid") : "";
  }

  const onsubmit = act(async () => {
    const version = versions[dataset.value];
    const what = resumed()
      ? { resume: origin.value, checkpoint: Number(checkpoint.value) || null }
      : { store: version.store, version: version.id, policy: form.elements.policy.value, size: form.elements.model_size.value };
    const { name } = await api("runs", "POST", { ...what, gpus: place.chosen(), parameters: parameters.values() });
    location.hash = address("runs", name);
  });
  const sections = [
    ["dataset", versions.length ? [field(t("version"), dataset), about] : howToMakeOne(folder)],
    ["policy", model],
    ["location", place],
    ["parameters", parameters.element],
    ["continue", earlier.length ? h("div.row", {}, field(t("run"), origin), checkpointField) : h("p.faint", {}, t("continue.none"))],
  ];
  const numbered = ([key, content], index) => card([h("span.step", {}, count(index + 1)), t(key)], content);
  const form = h("form", { onsubmit }, sections.map(numbered), h("div.row.middle", {}, start, hint));
  update();
  poll(signal, 3, async () => place.update(await api("gpus")));
  return [h("h1", {}, t("nav.new")), form];
}
