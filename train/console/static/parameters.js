// The "Parameters" section of the new-run form: the trainer's settings, checked as they are typed. The server describes
// each parameter as { name, default }, with `low` and `high` if it is an integer.
//
// A field shows what the user typed into it. Failing that, it shows the value of the run that is being continued, or
// else the trainer's default.
import { h } from "./dom.js";
import { draftInput } from "./drafts.js";
import { parseWholeNumber } from "./format.js";
import { t } from "./language.js";

const MAX_JOB_NAME_LENGTH = 200;
const CONTROL_CHARACTER = /[\x00-\x1f\x7f]/;
const FRACTION_BELOW_ONE = /^(0|0?\.\d+)$/;
const INPUT_MODES = { job_name: "text", ema: "decimal" }; // which keyboard a phone shows; the others are "numeric"

// `typed` is the draft that holds the user's input, by parameter. `onChange()` is called after each edit.
//
// Returns { element, update }. `update(inheritedSettings, startStep)` redraws the fields, given the settings of the run
// that is continued, if any, and the step that training starts from. It returns all values, or null if one is invalid.
export function parameterForm(parameters, typed, onChange) {
  const fields = parameters.map((parameter) => parameterField(parameter, typed, onChange));

  function restoreDefaults() {
    for (const name of Object.keys(typed)) delete typed[name];
    onChange();
  }

  function update(inheritedSettings, startStep) {
    const values = {};
    let isValid = true;
    for (const field of fields) {
      const { value, error } = field.update(inheritedSettings, startStep);
      values[field.name] = value;
      if (error) isValid = false;
    }
    return isValid ? values : null;
  }

  const element = [
    h("div.parameters", {}, fields.map((field) => field.element)),
    h("button", { type: "button", onclick: restoreDefaults }, t("parameters.restore")),
  ];
  return { element, update };
}

function parameterField(parameter, typed, onChange) {
  const { name } = parameter;
  const isCheckbox = typeof parameter.default === "boolean";
  const typeAttributes = isCheckbox ? { type: "checkbox" } : { inputmode: INPUT_MODES[name] ?? "numeric" };
  const attributes = { id: name, "aria-describedby": `${name}-problem ${name}-help`, ...typeAttributes };
  const input = draftInput(typed, name, attributes, { onChange });
  const fallbackLabel = h("span.faint");
  const errorText = h("p.bad-text", { id: `${name}-problem` });

  function describeValue(value) {
    if (isCheckbox) return value ? t("on") : t("off");
    return value == null ? t(`parameter.${name}.default`) : String(value);
  }

  // Redraw the field, and return { value, error }.
  function update(inheritedSettings, startStep) {
    const isContinuing = Boolean(inheritedSettings);
    const fallback = inheritedSettings?.[name] ?? parameter.default;
    fallbackLabel.textContent = t(isContinuing ? "inherited" : "default", { value: describeValue(fallback) });
    input.disabled = isContinuing && name === "seed"; // a continued run cannot change its seed
    const typedValue = input.disabled ? undefined : typed[name];
    const shownValue = typedValue ?? fallback ?? "";

    let result;
    if (isCheckbox) {
      input.checked = shownValue;
      result = { value: input.checked, error: "" };
    } else {
      if (input.value !== String(shownValue)) input.value = shownValue; // needless writes could move the caret
      result = parseParameter(parameter, input.value.trim(), startStep);
    }
    errorText.textContent = result.error;
    input.setAttribute("aria-invalid", Boolean(result.error));
    return result;
  }

  const element = h("div.parameter", {},
    h("div.row.spread", {}, h("label", { for: name }, t(`parameter.${name}`)), fallbackLabel),
    input,
    errorText,
    h("p.faint", { id: `${name}-help` }, t(`parameter.${name}.help`)),
  );
  return { name, element, update };
}

// Returns { value, error }: what to send to the server, and a message that is empty if the text is valid.
function parseParameter({ name, low, high }, text, startStep) {
  if (name === "job_name") {
    const isValid = [...text].length <= MAX_JOB_NAME_LENGTH && !CONTROL_CHARACTER.test(text);
    return { value: text, error: isValid ? "" : t("check.name") };
  }
  if (name === "ema") {
    // Full-width digits are accepted, and so is a comma or a Chinese full stop for the point. Empty means off.
    const decay = text.normalize("NFKC").replace(/[,。]/, ".") || "0";
    return { value: decay, error: FRACTION_BELOW_ONE.test(decay) ? "" : t("check.decay") };
  }
  const value = parseWholeNumber(text);
  if (value === null || value < low || value > high) return { value, error: t("check.number", { low, high }) };
  if (name === "steps" && value <= startStep) return { value, error: t("check.steps", { step: startStep }) };
  return { value, error: "" };
}
