// Line charts. The lines stretch with the page, and the labels are plain text beside them.
import { h, svg } from "./dom.js";
import { count, figure } from "./language.js";

const HUES = [220, 20, 140, 285, 48, 185, 335, 90];
const colour = (place) => `hsl(${HUES[place % 8]} 70% ${[48, 32, 66, 56][Math.floor(place / 8) % 4]}%)`;

export function swatch(place) {
  const element = h("span.swatch");
  element.style.background = colour(place);
  return element;
}

function extent(values) {
  return values.reduce(([low, high], value) => [Math.min(low, value), Math.max(high, value)], [Infinity, -Infinity]);
}

// `lines` are lists of [x, y], and `scale` is "tight", "zero" or "log".
// The element's `mark(x)` moves a cursor, and `onseek(x)` hears clicks and drags.
export function chart(lines, { label, format = (y) => figure(y, 3), scale = "tight", onseek } = {}) {
  const points = lines.flat();
  const [left, right] = extent(points.map(([x]) => x));
  const fromZero = scale === "zero";
  const [lift, drop] = scale === "log" && points.every(([, y]) => y > 0) ? [Math.log, Math.exp] : [Number, Number];
  let [low, high] = extent([...points.map(([, y]) => lift(y)), ...(fromZero ? [0] : [])]);
  if (low === high) [low, high] = [low - (fromZero && !low ? 0 : 1), high + 1];
  const across = (x) => (right > left ? (1000 * (x - left)) / (right - left) : 500);
  const down = (y) => (1000 * (high - lift(y))) / (high - low);
  const drawn = lines.map((line, place) => {
    const path = line.map(([x, y]) => `${across(x).toFixed(1)} ${down(y).toFixed(1)}`).join("L");
    return line.length > 0 && svg("path", { d: `M${path}h0`, stroke: colour(place), class: line.length > 1 ? "line" : "line dot" });
  });
  const cursor = svg("path", { class: "cursor" });
  const box = { viewBox: "0 0 1000 1000", preserveAspectRatio: "none", role: "img", "aria-label": label };
  const plot = svg("svg", box, svg("path", { class: "grid", d: "M0 0H1000M0 500H1000M0 1000H1000" }), drawn, cursor);
  if (onseek) {
    const seek = (event) => {
      const { x, width } = plot.getBoundingClientRect();
      if (event.buttons) onseek(left + ((event.clientX - x) / width) * (right - left));
    };
    plot.addEventListener("pointerdown", seek);
    plot.addEventListener("pointermove", seek);
    plot.classList.add("seekable");
  }
  const axis = (kind, texts) => h(`div.axis.${kind}`, {}, texts.map((text) => h("span", {}, text)));
  const ends = [...new Set([left, right])].map(count);
  const element = h("div.chart", {}, axis("y", [high, (high + low) / 2, low].map((y) => format(drop(y)))), plot, axis("x", ends));
  element.mark = (x) => cursor.setAttribute("d", `M${across(x)} 0V1000`);
  return element;
}
