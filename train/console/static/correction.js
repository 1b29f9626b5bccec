// The form in which a reviewer corrects an episode's instruction, and says where it starts and ends.
import { complain } from "./actions.js";
import { change } from "./api.js";
import { card, field, h } from "./dom.js";
import { draftInput, draftOf } from "./drafts.js";
import { t, wholeNumber } from "./language.js";

// People name the last frame that is kept, and an edit names the first that is cut.
const asTyped = ({ instruction, start, stop }) => ({ instruction: instruction ?? "", first: String(start ?? ""), last: String(stop ? stop - 1 : "") });

// `frameShown()` gives the number of the frame on the screen.
export function correctionForm(route, title, episode, frameShown) {
  const draft = draftOf(route, {});
  let saved = asTyped(episode.correction);
  const input = (name, attributes) => draftInput(draft, name, attributes, saved[name], update);
  const frame = (name, usual) => input(name, { class: "short", inputmode: "numeric", placeholder: usual });
  const inputs = {
    instruction: input("instruction", { placeholder: t("correction.unchanged") }),
    first: frame("first", episode.first_frame),
    last: frame("last", episode.first_frame + episode.frames - 1),
  };
  const state = h("span.faint", { role: "status" });
  const save = h("button.primary", {}, t("correction.save"));

  function update() {
    const isChanged = Object.entries(inputs).some(([name, { value }]) => value !== saved[name]);
    for (const each of [inputs.first, inputs.last]) each.setCustomValidity(each.value.trim() && wholeNumber(each.value) === null ? t("correction.frame") : "");
    save.disabled = !isChanged;
    state.textContent = isChanged ? t("correction.unsaved") : Object.values(saved).some(Boolean) ? t("correction.saved") : "";
  }

  async function onsubmit(event) {
    event.preventDefault();
    const [sent, last] = [{ ...draft }, wholeNumber(inputs.last.value)];
    const correction = { instruction: inputs.instruction.value, start: wholeNumber(inputs.first.value), stop: last === null ? null : last + 1 };
    document.activeElement.blur(); // the keys are the viewer's again
    try {
      saved = asTyped(await change(`${route}/correction`, "PUT", correction));
    } catch (error) {
      return complain(error, t("correction.failed", { episode: title }));
    }
    for (const name of Object.keys(sent).filter((each) => draft[each] === sent[each])) {
      delete draft[name];
      inputs[name].value = saved[name];
    }
    update();
  }

  function here(name) {
    const onclick = () => {
      inputs[name].value = draft[name] = String(frameShown());
      update();
    };
    return h("div.row", {}, field(t(`correction.${name}`), inputs[name]), h("button", { type: "button", onclick }, t(`correction.${name}.here`)));
  }

  update();
  const form = h("form.row.correction", { onsubmit }, field(t("correction.instruction"), inputs.instruction), here("first"), here("last"), save);
  return card([t("correction"), state], form, h("p.faint", {}, t("correction.help")));
}
