// The episode viewer's form for a correction: a new instruction, and the first and the last frame to keep. A correction
// is saved with the store's marks, and the next build from the marks applies it. An empty field changes nothing.
import { sendChange } from "./api.js";
import { card, field, h } from "./dom.js";
import { draftInput, getDraft } from "./drafts.js";
import { showError } from "./errors.js";
import { parseWholeNumber } from "./format.js";
import { t } from "./language.js";

// The form shows the last frame that is kept. The server's `stop` is the first frame that is cut.
function toFieldTexts({ instruction, start, stop }) {
  return { instruction: instruction ?? "", first: String(start ?? ""), last: stop ? String(stop - 1) : "" };
}

function toCorrection(inputs) {
  const last = parseWholeNumber(inputs.last.value);
  return {
    instruction: inputs.instruction.value,
    start: parseWholeNumber(inputs.first.value),
    stop: last === null ? null : last + 1,
  };
}

// `episode` is the server's description of the episode at `episodeRoute`, and `title` names it in error messages.
// `visibleFrame()` returns the number of the frame that the player shows.
export function correctionCard(episodeRoute, title, episode, visibleFrame) {
  const draft = getDraft(episodeRoute, {});
  let savedTexts = toFieldTexts(episode.correction);

  function makeInput(name, attributes) {
    return draftInput(draft, name, attributes, { fallback: savedTexts[name], onChange: update });
  }
  const lastFrame = episode.first_frame + episode.frames - 1;
  const inputs = {
    instruction: makeInput("instruction", { placeholder: t("correction.unchanged") }),
    first: makeInput("first", { class: "short", inputmode: "numeric", placeholder: episode.first_frame }),
    last: makeInput("last", { class: "short", inputmode: "numeric", placeholder: lastFrame }),
  };
  const status = h("span.faint", { role: "status" });
  const saveButton = h("button.primary", {}, t("correction.save"));

  function update() {
    for (const input of [inputs.first, inputs.last]) {
      const isValid = input.value.trim() === "" || parseWholeNumber(input.value) !== null;
      input.setCustomValidity(isValid ? "" : t("correction.frame"));
    }
    const isChanged = Object.entries(inputs).some(([name, input]) => input.value !== savedTexts[name]);
    const hasSavedCorrection = Object.values(savedTexts).some((text) => text !== "");
    saveButton.disabled = !isChanged;
    if (isChanged) status.textContent = t("correction.unsaved");
    else status.textContent = hasSavedCorrection ? t("correction.saved") : "";
  }

  async function save(event) {
    event.preventDefault();
    const sentDraft = { ...draft };
    const correction = toCorrection(inputs);
    document.activeElement.blur(); // so that the viewer's keyboard shortcuts work again
    try {
      savedTexts = toFieldTexts(await sendChange(`${episodeRoute}/correction`, "PUT", correction));
    } catch (error) {
      showError(error, t("correction.failed", { episode: title }));
      return;
    }
    for (const [name, sentText] of Object.entries(sentDraft)) {
      const wasEditedMeanwhile = draft[name] !== sentText;
      if (wasEditedMeanwhile) continue;
      delete draft[name];
      inputs[name].value = savedTexts[name];
    }
    update();
  }

  // The field "first" or "last", with a button that fills in the frame on the screen.
  function frameField(name) {
    function useVisibleFrame() {
      draft[name] = String(visibleFrame());
      inputs[name].value = draft[name];
      update();
    }
    return h("div.row", {},
      field(t(`correction.${name}`), inputs[name]),
      h("button", { type: "button", onclick: useVisibleFrame }, t(`correction.${name}.here`)),
    );
  }

  update();
  const form = h("form.row.correction", { onsubmit: save },
    field(t("correction.instruction"), inputs.instruction),
    frameField("first"),
    frameField("last"),
    saveButton,
  );
  return card([t("correction"), status], form, h("p.faint", {}, t("correction.help")));
}
