// Where a run trains: a card for each GPU, and one for the CPU.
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

// The element's `chosen()` gives the UUIDs, or none for the CPU, and `update(gpus)` takes new readings.
export function locationChoice(gpus) {
  let chosen = gpus.cards.filter((gpu) => gpu.busy === false).slice(0, 1).map((gpu) => gpu.uuid);
  const element = region(({ state, cards, error }) => [
    state === "error" && notice("bad", h("span", {}, t("gpu.error"), " ", h("code", {}, error))),
    state === "none" && h("p.faint", {}, t("gpu.none")),
    h("div.choices", {},
      cards.map((gpu) => gpuCard(gpu, chosen.includes(gpu.uuid), (event) => choose([...chosen.filter((id) => id !== gpu.uuid), ...(event.target.checked ? [gpu.uuid] : [])]))),
      h("label.choice", {},
        h("input", { type: "radio", id: "cpu", checked: !chosen.length, onchange: () => choose([]) }),
        h("div", {}, h("b", {}, t("cpu")), h("p", {}, t("cpu.help"))),
      ),
    ),
  ]);
  function choose(uuids) {
    chosen = uuids;
    element.show({ ...gpus, chosen });
  }
  element.update = (now) => ((gpus = now), choose(chosen));
  element.chosen = () => chosen;
  choose(chosen);
  return element;
}
