// The trainer's settings, checked as they are typed against the bounds that the trainer itself has.
// A field shows what was typed into it, or else what the run that is continued had, or else the default.
import { h } from "./dom.js";
import { draftInput } from "./drafts.js";
import { t, wholeNumber } from "./language.js";

// [the value to send, what is wrong with it]. `after` is the step that the run starts from.
function parsed({ name, low, high }, text, after) {
  if (name === "job_name") return [text, [...text].length > 200 || /[\x00-\x1f\x7f]/.test(text) ? t("check.name") : ""];
  if (name === "ema") {
    const decay = text.normalize("NFKC").replace(/[,。]/, ".") || "0";
    return [decay, /^(0|0?\.\d+)$/.test(decay) ? "" : t("check.decay")];
  }
  const number = wholeNumber(text);
  if (number === null || number < low || number > high) return [null, t("check.number", { low, high })];
  return [number, name === "steps" && number <= after ? t("check.steps", { step: after }) : ""];
}

function parameterField(parameter, typed, onchange) {
  const { name, default: usual } = parameter;
  const isSwitch = typeof usual === "boolean";
  const kind = isSwitch ? { type: "checkbox" } : { inputmode: { job_name: "text", ema: "decimal" }[name] ?? "numeric" };
  const input = draftInput(typed, name, { id: name, "aria-describedby": `${name}-problem ${name}-help`, ...kind }, "", onchange);
  const [origin, problem] = [h("span.faint"), h("p.bad-text", { id: `${name}-problem` })];
  const spelled = (value) => (isSwitch ? t(value ? "on" : "off") : value == null ? t(`parameter.${name}.default`) : String(value));
  const label = h("label", { for: name }, t(`parameter.${name}`));
  const help = h("p.faint", { id: `${name}-help` }, t(`parameter.${name}.help`));

  function update(earlier, after) {
    const inherited = earlier?.[name] ?? usual;
    input.disabled = name === "seed" && Boolean(earlier);
    const shown = (input.disabled ? inherited : typed[name] ?? inherited) ?? "";
    if (isSwitch) input.checked = shown;
    else if (input.value !== String(shown)) input.value = shown;
    origin.textContent = t(earlier ? "inherited" : "default", { value: spelled(inherited) });
    const [value, wrong] = isSwitch ? [input.checked, ""] : parsed(parameter, input.value.trim(), after);
    problem.textContent = wrong;
    input.setAttribute("aria-invalid", Boolean(wrong));
    return wrong ? null : [name, value];
  }

  return { update, element: h("div.parameter", {}, h("div.row.spread", {}, label, origin), input, problem, help) };
}

// `update(earlier, after)` shows the values for that run's settings and step, and gives them, or null if one is wrong.
export function parameterForm(parameters, typed, onchange) {
  const fields = parameters.map((parameter) => parameterField(parameter, typed, onchange));
  function restore() {
    Object.keys(typed).forEach((name) => delete typed[name]);
    onchange();
  }
  return {
    element: [h("div.parameters", {}, fields.map((each) => each.element)), h("button", { type: "button", onclick: restore }, t("parameters.restore"))],
    update(earlier, after) {
      const entries = fields.map((each) => each.update(earlier, after));
      return entries.every(Boolean) ? Object.fromEntries(entries) : null;
    },
  };
}
