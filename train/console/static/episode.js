// The episode viewer. A step's pictures, numbers and instruction arrive together and are shown together.
import { explainedError } from "./actions.js";
import { path, read, request } from "./api.js";
import { chart, swatch } from "./chart.js";
import { correctionForm } from "./correction.js";
import { address, badge, card, fill, h, notice, option, shortId } from "./dom.js";
import { returnTo } from "./episode-list.js";
import { figure, t } from "./language.js";
import { markButtons } from "./marks.js";

const CHUNK = 16; // steps in a request
const KEPT = 24; // chunks

async function decoded(source) {
  const image = source && Object.assign(new Image(), { src: source });
  await image?.decode();
  return image;
}

function stepReader(route, frames) {
  const chunks = new Map();
  function chunk(place) {
    if (!chunks.has(place) && place * CHUNK < frames) {
      const withImages = async (step) => ({ ...step, pictures: await Promise.all(step.pictures.map(decoded)) });
      const steps = request(`${route}/steps?start=${place * CHUNK}&count=${CHUNK}`).then((all) => Promise.all(all.map(withImages)));
      steps.catch(() => chunks.delete(place));
      chunks.set(place, steps);
      if (chunks.size > KEPT) chunks.delete(chunks.keys().next().value);
    }
    return chunks.get(place);
  }
  return async (step) => {
    const place = Math.floor(step / CHUNK);
    const [own] = [place, place + 1, place + 2].map(chunk);
    return (await own)[step % CHUNK];
  };
}

function curves(episode, track, onseek) {
  const { names, values, width } = episode[track];
  const lines = values.map((line) => line.map((value, place) => [episode.first_frame + episode.steps[place], value]));
  const plot = chart(lines, { label: t(`part.${track}`), onseek });
  const readings = names.map(() => h("b"));
  const legend = h("div.legend", {}, names.map((name, place) => h("span", {}, swatch(place), h("span.faint", {}, name.replace(/^observation[./]/, "")), readings[place])));
  const element = card(t(`part.${track}`), plot, legend, width > names.length && h("p.faint", {}, t("episode.dimensions", { shown: names.length, width })));
  const show = (frame, step) => {
    plot.mark(frame);
    readings.forEach((reading, place) => (reading.textContent = figure(step[track][place])));
  };
  return { element, show };
}

// `filter` is the list's, and decides which episodes are the previous and the next.
export async function episodePage(signal, name, id, number, filter) {
  const route = path("stores", name, id, "episodes", number);
  const episode = await read(filter ? `${route}?mark=${path(filter)}` : route);
  const readStep = stepReader(route, episode.frames);
  const last = episode.frames - 1;
  const title = t("episode.title", { number });
  let [wanted, onScreen, playing] = [0, 0, null];
  returnTo(id, Number(number));

  const canvases = episode.cameras.map(({ name, width, height }) => h("canvas", { width, height, role: "img", "aria-label": name }));
  const captions = episode.cameras.map(() => h("figcaption"));
  const figures = canvases.map((canvas, place) => h("figure", {}, canvas, captions[place]));
  figures.forEach((element, place) => element.style.setProperty("--aspect", canvases[place].width / canvases[place].height));
  const [instruction, position, failure] = [h("p.instruction"), h("span.position"), h("div")];
  const seek = (step) => (pause(), go(step));
  const slider = h("input", { type: "range", min: 0, max: last, value: 0, "aria-label": t("episode.frame"), oninput: () => seek(Number(slider.value)) });
  const speed = h("select", { "aria-label": t("episode.speed") }, [0.25, 0.5, 1, 2, 4].map((times) => option(times, `${times}×`, 1)));
  const toggle = h("button.primary.play.repeats", { onclick: () => (playing ? pause() : play()) }, t("episode.play"));
  const plots = ["state", "action"].filter((track) => episode[track].width).map((track) => curves(episode, track, (x) => seek(x - episode.first_frame)));

  async function go(to) {
    const place = (wanted = Math.min(Math.max(Math.round(to), 0), last));
    let step;
    try {
      step = await readStep(place);
    } catch (error) {
      pause();
      return fill(failure, notice("bad", explainedError(error))); // the episode can still be marked, and left
    }
    if (place !== wanted) return;
    onScreen = place;
    fill(failure);
    step.pictures.forEach((image, camera) => {
      const { width, height, name, kind } = episode.cameras[camera];
      const context = canvases[camera].getContext("2d");
      image ? context.drawImage(image, 0, 0, width, height) : context.clearRect(0, 0, width, height);
      captions[camera].textContent = t(image ? `episode.${kind}` : "episode.no_video", { name });
    });
    plots.forEach((plot) => plot.show(episode.first_frame + place, step));
    fill(instruction, step.instruction || h("span.faint", {}, t("no_instruction")));
    position.textContent = `${episode.first_frame + place} / ${episode.first_frame + last}`;
    slider.value = place;
  }

  function pause() {
    playing = null;
    toggle.textContent = t("episode.play");
  }

  async function play() {
    const own = (playing = {});
    toggle.textContent = t("episode.pause");
    if (wanted === last) await go(0);
    for (let [at, before] = [wanted, performance.now()]; wanted < last; ) {
      await new Promise(requestAnimationFrame);
      if (playing !== own || signal.aborted) return;
      const now = performance.now();
      at += (Math.min(now - before, 100) / 1000) * (episode.fps ?? 10) * speed.value; // a wait for data skips nothing
      before = now;
      if (Math.floor(at) > wanted) await go(Math.floor(at));
    }
    pause();
  }

  const marks = markButtons(name, id, Number(number), episode.mark);
  const open = (other) => (location.hash = address("datasets", name, id, other, ...(filter ? [filter] : [])));
  const neighbour = (key) => h("button.repeats", { disabled: episode[key] == null, onclick: () => open(episode[key]) }, t(key));
  const [previous, next] = ["previous", "next"].map(neighbour);
  const keys = {
    " ": () => toggle.click(),
    arrowleft: () => seek(wanted - 1),
    arrowright: () => seek(wanted + 1),
    a: () => marks.press("approved"),
    r: () => marks.press("rejected"),
    h: () => marks.press("held_out"),
    u: () => marks.press(null),
    p: () => previous.click(),
    n: () => next.click(),
  };
  addEventListener("keydown", (event) => {
    const key = event.key?.toLowerCase();
    const isTaken = event.target.matches(`select, input:not([type=range])${key === " " ? ", button" : ""}`);
    if (!marks.isConnected || isTaken || event.ctrlKey || event.metaKey || event.altKey || !Object.hasOwn(keys, key)) return;
    event.preventDefault();
    if (!event.repeat || !"arhu".includes(key)) keys[key](); // a key that is still down was not meant for the next episode
  }, { signal });

  // After a click or a choice the keys belong to the viewer again, so space does not repeat it.
  marks.addEventListener("click", (event) => event.detail && event.target.blur());
  speed.addEventListener("change", () => speed.blur());

  await go(0);
  return [
    h("div.row.spread.heading", {},
      h("h1", {}, h("a", { href: address("datasets", name, id) }, name), " / ", title, " ", badge(episode.split, t(`split.${episode.split}`))),
      h("div.row", {}, marks, h("div.pager", {}, previous, next)),
    ),
    card(null,
      instruction,
      h("div.cameras", {}, figures),
      h("div.transport", {}, toggle, slider, position, speed),
      failure,
    ),
    correctionForm(route, title, episode, () => episode.first_frame + onScreen),
    h("div.columns", {}, plots.map((plot) => plot.element)),
    h("p.faint", {}, t("version"), " ", shortId(id), episode.origin && [" · ", h("span", {}, t("episode.origin", episode.origin))], h("span.keys", {}, " · ", t("episode.keys"))),
  ];
}
