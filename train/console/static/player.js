// Plays an episode in the episode viewer: its cameras, its instruction, and charts of its state and action. They are
// all updated at once from one fetched step, so they never show different moments.
//
// A step's index counts from 0 in this version's episode. Users see frame numbers, which count from the start of the
// original recording: `episode.first_frame` plus the index.
import { chart, swatch } from "./chart.js";
import { card, h, notice, option, setChildren } from "./dom.js";
import { errorMessage } from "./errors.js";
import { formatNumber } from "./format.js";
import { t } from "./language.js";
import { stepReader } from "./step-reader.js";

const SPEEDS = [0.25, 0.5, 1, 2, 4];
const DEFAULT_FPS = 10;
const MAX_TICK_MS = 100; // a longer gap between two animation frames counts as this, so a wait for data skips nothing

// `episode` is the server's description of the episode at `episodeRoute`. Playback ends when `signal` is aborted.
// Returns the elements `screen` and `charts`, and functions that control the player.
export function episodePlayer(signal, episodeRoute, episode) {
  const readStep = stepReader(episodeRoute, episode.frames);
  const lastIndex = episode.frames - 1;
  let requestedIndex = 0; // the step to show, which may still be loading
  let visibleIndex = 0;
  let currentPlayback = null; // identifies the call of `play` that is running; null while paused

  const cameras = episode.cameras.map(cameraView);
  const tracks = ["state", "action"].filter((track) => episode[track].width > 0);
  const charts = tracks.map((track) => trackChart(episode, track, (frame) => seek(frame - episode.first_frame)));
  const instruction = h("p.instruction");
  const frameLabel = h("span.position");
  const errorArea = h("div");
  const playButton = h("button.primary.play.repeats", { onclick: togglePlay }, t("episode.play"));
  const slider = h("input", { type: "range", min: 0, max: lastIndex, value: 0, "aria-label": t("episode.frame") });
  slider.addEventListener("input", () => seek(Number(slider.value)));
  const speedOptions = SPEEDS.map((speed) => option(speed, `${speed}×`, 1));
  const speedSelect = h("select", { "aria-label": t("episode.speed") }, speedOptions);
  speedSelect.addEventListener("change", () => speedSelect.blur()); // so that the keyboard shortcuts work again

  // Fetch and show the step nearest to `wantedIndex`. An error is shown and not thrown, so that the rest of the viewer
  // still works and a damaged episode can be rejected.
  async function showStep(wantedIndex) {
    const index = Math.min(Math.max(Math.round(wantedIndex), 0), lastIndex);
    requestedIndex = index;
    let step;
    try {
      step = await readStep(index);
    } catch (error) {
      pause();
      setChildren(errorArea, notice("bad", errorMessage(error)));
      return;
    }
    if (index !== requestedIndex) return; // another step was requested meanwhile

    visibleIndex = index;
    const frame = episode.first_frame + index;
    errorArea.replaceChildren();
    step.pictures.forEach((image, camera) => cameras[camera].show(image));
    charts.forEach((plot) => plot.show(frame, step));
    setChildren(instruction, step.instruction || h("span.faint", {}, t("no_instruction")));
    frameLabel.textContent = `${frame} / ${episode.first_frame + lastIndex}`;
    slider.value = index;
  }

  function seek(index) {
    pause();
    showStep(index);
  }

  function togglePlay() {
    if (currentPlayback) pause();
    else play();
  }

  function pause() {
    currentPlayback = null;
    playButton.textContent = t("episode.play");
  }

  async function play() {
    const thisPlayback = Symbol("playback");
    currentPlayback = thisPlayback;
    playButton.textContent = t("episode.pause");
    if (requestedIndex === lastIndex) await showStep(0);

    const fps = episode.fps ?? DEFAULT_FPS;
    let playhead = requestedIndex; // in steps, with a fraction
    let previousTime = performance.now();
    while (requestedIndex < lastIndex) {
      await new Promise(requestAnimationFrame);
      if (currentPlayback !== thisPlayback || signal.aborted) return;
      const now = performance.now();
      const elapsedSeconds = Math.min(now - previousTime, MAX_TICK_MS) / 1000;
      previousTime = now;
      playhead += elapsedSeconds * fps * Number(speedSelect.value);
      if (Math.floor(playhead) > requestedIndex) await showStep(Math.floor(playhead));
    }
    pause();
  }

  return {
    screen: card(null,
      instruction,
      h("div.cameras", {}, cameras.map((camera) => camera.element)),
      h("div.transport", {}, playButton, slider, frameLabel, speedSelect),
      errorArea,
    ),
    charts: h("div.columns", {}, charts.map((plot) => plot.element)),
    showStep,
    togglePlay,
    moveBy: (steps) => seek(requestedIndex + steps),
    visibleFrame: () => episode.first_frame + visibleIndex,
  };
}

// One camera's picture and caption. `kind` is "image" or "depth". `show(image)` takes null if it has no video.
function cameraView({ name, width, height, kind }) {
  const canvas = h("canvas", { width, height, role: "img", "aria-label": name });
  const caption = h("figcaption");
  const element = h("figure", {}, canvas, caption);
  element.style.setProperty("--aspect", width / height);

  function show(image) {
    const context = canvas.getContext("2d");
    if (image) {
      context.drawImage(image, 0, 0, width, height);
      caption.textContent = t(`episode.${kind}`, { name });
    } else {
      context.clearRect(0, 0, width, height);
      caption.textContent = t("episode.no_video", { name });
    }
  }
  return { element, show };
}

// A chart of the track "state" or "action" over the whole episode, with a line for each dimension. `show(frame, step)`
// moves its cursor, and puts that step's values in the legend. A click on it calls `onSeek(frame)`.
function trackChart(episode, track, onSeek) {
  const { names, values, width } = episode[track];
  const title = t(`part.${track}`);
  const frames = episode.steps.map((index) => episode.first_frame + index); // those that `values` was sampled at
  const lines = values.map((line) => line.map((value, point) => [frames[point], value]));
  const plot = chart(lines, { label: title, onSeek });

  const readouts = names.map(() => h("b"));
  const legendEntries = names.map((name, dimension) => {
    const shortName = name.replace(/^observation[./]/, "");
    return h("span", {}, swatch(dimension), h("span.faint", {}, shortName), readouts[dimension]);
  });
  const hasMoreDimensions = width > names.length;
  const note = hasMoreDimensions && h("p.faint", {}, t("episode.dimensions", { shown: names.length, width }));

  function show(frame, step) {
    plot.moveCursor(frame);
    readouts.forEach((readout, dimension) => {
      readout.textContent = formatNumber(step[track][dimension]);
    });
  }
  return { element: card(title, plot, h("div.legend", {}, legendEntries), note), show };
}
