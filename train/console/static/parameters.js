// The trainer's settings, checked as they are typed against the bounds that the trainer itself has.
import { h } from "./dom.js";
import { t } from "./language.js";

function complaint({ name, low, high }, text, after) {
  if (name === "job_name") return [...text].length > 200 || /[\x00-\x1f\x7f]/.test(text) ? t("check.name") : "";
  if (!/^\d+$/.test(text) || Number(text) < low || Number(text) > high) return t("check.number", { low, high });
  return name === "steps" && Number(text) <= after ? t("check.steps", { step: after }) : "";
}

function parameterField(parameter, oninput) {
  const { name, default: usual } = parameter;
  const isSwitch = typeof usual === "boolean";
  const kind = isSwitch ? { type: "checkbox" } : { inputmode: name === "job_name" ? null : "numeric", autocomplete: "off" };
  const input = h("input", { id: name, "aria-describedby": `${name}-problem ${name}-help`, oninput, ...kind });
  const problem = h("p.bad-text", { id: `${name}-problem` });
  const shown = isSwitch ? t(usual ? "on" : "off") : usual === null ? t("parameter.job_name.default") : String(usual);
  const label = h("label", { for: name }, t(`parameter.${name}`));
  const help = h("p.faint", { id: `${name}-help` }, t(`parameter.${name}.help`));
  return {
    name,
    input,
    element: h("div.parameter", {}, h("div.row.spread", {}, label, h("span.faint", {}, t("default", { value: shown }))), input, problem, help),
    get: () => (isSwitch ? input.checked : input.value.trim()),
    set: (value = usual) => (isSwitch ? (input.checked = value) : (input.value = value ?? "")),
    check(after) {
      problem.textContent = isSwitch ? "" : complaint(parameter, input.value.trim(), after);
      input.setAttribute("aria-invalid", Boolean(problem.textContent));
      return !problem.textContent;
    },
  };
}

export function parameterForm(parameters, onchange) {
  const fields = parameters.map((parameter) => parameterField(parameter, onchange));
  const restore = () => (fields.forEach((each) => each.input.disabled || each.set()), onchange());
  fields.forEach((each) => each.set());
  return {
    element: [h("div.parameters", {}, fields.map((each) => each.element)), h("button", { type: "button", onclick: restore }, t("parameters.restore"))],
    values: () => Object.fromEntries(fields.map((each) => [each.name, each.get()])),
    // `after` is the step of the checkpoint that the run starts from.
    check: (after) => fields.map((each) => each.check(after)).every(Boolean),
    follow(run) {
      if (run) fields.forEach((each) => each.set(run.settings[each.name]));
      fields.find((each) => each.name === "seed").input.disabled = Boolean(run);
    },
  };
}
