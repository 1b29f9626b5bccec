// The "Location" section of the new-run form, which chooses where a run trains: on some of the GPUs, or on the CPU.
import { badge, h, notice, region } from "./dom.js";
import { messageWithDetail } from "./errors.js";
import { t } from "./language.js";

// `initialReport` is the server's { state, cards, error } about its GPUs. The choice is kept in `draft.gpus` as a list
// of UUIDs, which is empty for the CPU, and starts as the first idle GPU. `onChange()` is called after each change.
//
// The element has two methods. `update(report)` shows new readings. `isValid()` is false while a chosen GPU is missing,
// because the run must not silently start on fewer GPUs or on the CPU.
export function deviceChoice(initialReport, draft, onChange) {
  let report = initialReport;
  const firstIdleGpu = report.cards.find((gpu) => gpu.busy === false);
  draft.gpus ??= firstIdleGpu ? [firstIdleGpu.uuid] : [];

  const chosenAndPresent = () => draft.gpus.filter((uuid) => report.cards.some((gpu) => gpu.uuid === uuid));
  const isValid = () => chosenAndPresent().length === draft.gpus.length;

  function choose(uuids) {
    draft.gpus = uuids;
    draw();
    onChange();
  }

  function setGpuChosen(uuid, isChosen) {
    const others = chosenAndPresent().filter((other) => other !== uuid);
    choose(isChosen ? [...others, uuid] : others);
  }

  function missingGpuNotice() {
    const useOthers = h("button", { type: "button", onclick: () => choose(chosenAndPresent()) }, t("gpu.rest"));
    return notice("warn", h("span", {}, t("gpu.gone")), chosenAndPresent().length > 0 && useOthers);
  }

  const element = region(({ state, cards, error, chosen }) => [
    h("div.choices", {},
      cards.map((gpu) => gpuChoice(gpu, chosen.includes(gpu.uuid), setGpuChosen)),
      cpuChoice(chosen.length === 0, () => choose([])),
    ),
    state === "none" && h("p.faint", {}, t("gpu.none")),
    error && driverNotice(state, error),
    !isValid() && missingGpuNotice(),
  ]);

  function draw() {
    element.show({ ...report, chosen: draft.gpus });
  }

  function update(newReport) {
    report = newReport;
    draw();
  }

  draw();
  return Object.assign(element, { update, isValid });
}

function driverNotice(state, error) {
  if (state === "ok") return notice("warn", messageWithDetail("gpu.warning", error));
  return notice("bad", messageWithDetail("gpu.error", error));
}

function cpuChoice(isChosen, onChoose) {
  return h("label.choice", {},
    h("input", { type: "radio", id: "cpu", checked: isChosen, onchange: onChoose }),
    h("div", {}, h("b", {}, t("cpu")), h("p", {}, t("cpu.help"))),
  );
}

// A checkbox with the GPU's readings, any of which may be null. Ticking it calls `setChosen(uuid, isChosen)`.
function gpuChoice(gpu, isChosen, setChosen) {
  const unknown = t("gpu.unknown");
  const hasMemoryReading = Boolean(gpu.memory_total) && gpu.memory_used != null;
  const readings = {
    "gpu.memory": hasMemoryReading ? `${asGiB(gpu.memory_used)} / ${asGiB(gpu.memory_total)} GiB` : unknown,
    "gpu.utilization": gpu.utilization == null ? unknown : `${gpu.utilization}%`,
    "gpu.temperature": gpu.temperature == null ? unknown : `${gpu.temperature} °C`,
  };
  const memoryBar = h("progress", { max: gpu.memory_total, value: gpu.memory_used, "aria-label": t("gpu.memory") });
  const onchange = (event) => setChosen(gpu.uuid, event.target.checked);
  return h("label.choice.gpu", {},
    h("input", { type: "checkbox", id: `gpu-${gpu.index}`, checked: isChosen, onchange }),
    h("div", {},
      h("b", {}, `${gpu.index} · ${gpu.name}`),
      busyBadge(gpu),
      hasMemoryReading && memoryBar,
      h("dl", {}, Object.entries(readings).map(([key, text]) => [h("dt", {}, t(key)), h("dd", {}, text)])),
    ),
  );
}

function busyBadge(gpu) {
  if (gpu.busy == null) return badge("unknown", t("gpu.unknown"));
  return gpu.busy ? badge("busy", t("gpu.busy")) : badge("idle", t("gpu.idle"));
}

function asGiB(mebibytes) {
  return (mebibytes / 1024).toFixed(1);
}
