// Where a run trains: a card for each GPU, and one for the CPU.
import { explained } from "./actions.js";
import { badge, h, notice, region } from "./dom.js";
import { t } from "./language.js";

const reading = (value, format) => (value == null ? t("gpu.unknown") : format(value));
const gigabytes = (mebibytes) => (mebibytes / 1024).toFixed(1);

function gpuCard(gpu, chosen, onchange) {
  const memory = gpu.memory_total && gpu.memory_used != null;
  const state = gpu.busy == null ? "unknown" : gpu.busy ? "busy" : "idle";
  const facts = [
    ["gpu.memory", memory ? `${gigabytes(gpu.memory_used)} / ${gigabytes(gpu.memory_total)} GiB` : t("gpu.unknown")],
    ["gpu.utilization", reading(gpu.utilization, (value) => `${value}%`)],
    ["gpu.temperature", reading(gpu.temperature, (value) => `${value} °C`)],
  ];
  return h("label.choice.gpu", {},
    h("input", { type: "checkbox", id: `gpu-${gpu.index}`, checked: chosen, onchange }),
    h("div", {},
      h("b", {}, `${gpu.index} · ${gpu.name}`), badge(state, t(`gpu.${state}`)),
      memory && h("progress", { max: gpu.memory_total, value: gpu.memory_used, "aria-label": t("gpu.memory") }),
      h("dl", {}, facts.map(([key, text]) => [h("dt", {}, t(key)), h("dd", {}, text)])),
    ),
  );
}

// `draft.gpus` has the UUIDs, or none for the CPU. The element's `update(gpus)` takes new readings.
// While a chosen GPU is missing `isReady()` is false, since neither the CPU nor fewer GPUs were asked for.
export function locationChoice(gpus, draft, onchange) {
  draft.gpus ??= gpus.cards.filter((gpu) => gpu.busy === false).slice(0, 1).map((gpu) => gpu.uuid);
  const present = () => draft.gpus.filter((uuid) => gpus.cards.some((gpu) => gpu.uuid === uuid));
  const isReady = () => present().length === draft.gpus.length;
  const toggle = (uuid) => (event) => choose([...present().filter((other) => other !== uuid), ...(event.target.checked ? [uuid] : [])]);
  const element = region(({ state, cards, error, chosen }) => [
    h("div.choices", {},
      cards.map((gpu) => gpuCard(gpu, chosen.includes(gpu.uuid), toggle(gpu.uuid))),
      h("label.choice", {},
        h("input", { type: "radio", id: "cpu", checked: !chosen.length, onchange: () => choose([]) }),
        h("div", {}, h("b", {}, t("cpu")), h("p", {}, t("cpu.help"))),
      ),
    ),
    state === "none" && h("p.faint", {}, t("gpu.none")),
    error && notice(state === "ok" ? "warn" : "bad", explained(state === "ok" ? "gpu.warning" : "gpu.error", error)),
    !isReady() && notice("warn", h("span", {}, t("gpu.gone")), present().length > 0 && h("button", { type: "button", onclick: () => choose(present()) }, t("gpu.rest"))),
  ]);
  const draw = () => element.show({ ...gpus, chosen: draft.gpus });

  function choose(uuids) {
    draft.gpus = uuids;
    draw();
    onchange();
  }

  function update(readings) {
    gpus = readings;
    draw();
  }

  draw();
  return Object.assign(element, { update, isReady });
}
