// The episode viewer. A step's pictures, numbers and instruction arrive together and are shown together.
import { api, complain, path } from "./api.js";
import { chart, swatch } from "./chart.js";
import { address, badge, card, fill, h, option, shortId } from "./dom.js";
import { figure, t } from "./language.js";
import { markButtons } from "./marks.js";
import { returnTo } from "./store.js";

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
      const steps = api(`${route}/steps?start=${place * CHUNK}&count=${CHUNK}`).then((all) => Promise.all(all.map(withImages)));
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
  const legend = h("div.legend", {}, names.map((name, place) => h("span", {}, swatch(place), h("span", { title: name }, name.replace(/^observation[./]/, "")), readings[place])));
  const element = card(t(`part.${track}`), plot, legend, width > names.length && h("p.faint", {}, t("episode.dimensions", { shown: names.length, width })));
  const show = (frame, step) => {
    plot.mark(frame);
    readings.forEach((reading, place) => (reading.textContent = figure(step[track][place])));
  };
  return { element, show };
}

export async function episodePage(signal, name, id, number) {
  const route = path("stores", name, id, "episodes", number);
  const episode = await api(route);
  const read = stepReader(route, episode.frames);
  const last = episode.frames - 1;
  let [wanted, playing] = [0, null];
  returnTo(id, episode.place);

  const canvases = episode.cameras.map(({ name, width, height }) => h("canvas", { width, height, role: "img", "aria-label": name }));
  const captions = episode.cameras.map(() => h("figcaption"));
  const figures = canvases.map((canvas, place) => h("figure", {}, canvas, captions[place]));
  figures.forEach((element, place) => element.style.setProperty("--aspect", canvases[place].width / canvases[place].height));
  const [instruction, position] = [h("p.instruction"), h("span.position")];
  const seek = (step) => (pause(), go(step).catch(complain));
  const slider = h("input", { type: "range", min: 0, max: last, value: 0, "aria-label": t("episode.frame"), oninput: () => seek(Number(slider.value)) });
  const speed = h("select", { "aria-label": t("episode.speed") }, [0.25, 0.5, 1, 2, 4].map((times) => option(times, `${times}×`, 1)));
  const toggle = h("button.primary.play", { onclick: () => (playing ? pause() : play().catch((error) => (pause(), complain(error)))) }, t("episode.play"));
  const plots = ["state", "action"].filter((track) => episode[track].width).map((track) => curves(episode, track, (x) => seek(x - episode.first_frame)));

  async function go(to) {
    const place = (wanted = Math.min(Math.max(Math.round(to), 0), last));
    const step = await read(place);
    if (place !== wanted) return;
    step.pictures.forEach((image, camera) => {
      const { width, height, name } = episode.cameras[camera];
      const context = canvases[camera].getContext("2d");
      image ? context.drawImage(image, 0, 0, width, height) : context.clearRect(0, 0, width, height);
      captions[camera].textContent = image ? name : t("episode.no_video", { name });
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

  const marks = markButtons(name, id, Number(number), episode.mark, () => {});
  const neighbour = (key) => h("button", { disabled: episode[key] == null, onclick: () => (location.hash = address("datasets", name, id, episode[key])) }, t(key));
  const [previous, next] = ["previous", "next"].map(neighbour);
  const buttons = { " ": toggle, a: marks.children[0], r: marks.children[1], h: marks.children[2], p: previous, n: next };
  addEventListener("keydown", (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches(event.key === " " ? "select, button" : "select")) return;
    if (move) seek(wanted + move);
    else if (Object.hasOwn(buttons, event.key)) buttons[event.key].click();
    else return;
    event.preventDefault();
  }, { signal });

  // After a click or a choice the keys belong to the viewer again, so space does not repeat it.
  marks.addEventListener("click", (event) => event.detail && event.target.blur());
  speed.addEventListener("change", () => speed.blur());

  await go(0);
  const title = t("episode.title", { number });
  return [
    h("div.row.spread.heading", {},
      h("h1", {}, h("a", { href: address("datasets", name, id) }, name), " / ", title, " ", badge(episode.split, t(`split.${episode.split}`))),
      episode.origin && h("p.faint", {}, t("episode.origin", episode.origin)),
      h("div.row", {}, marks, h("div.pager", {}, previous, next)),
    ),
    card(null,
      instruction,
      h("div.cameras", {}, figures),
      h("div.transport", {}, toggle, slider, position, speed),
    ),
    h("div.columns", {}, plots.map((plot) => plot.element)),
    h("p.faint", {}, t("version"), " ", shortId(id), h("span.keys", {}, " · ", t("episode.keys"))),
  ];
}
