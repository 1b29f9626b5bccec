// Line charts, for an episode's state and action and for a run's metrics. The lines are an SVG that stretches with the
// page. The axis labels are HTML beside it, so that they do not stretch.
import { h, svg } from "./dom.js";
import { formatCount, formatNumber } from "./format.js";

const SIZE = 1000; // the width and the height of the SVG, in its own coordinates
const HUES = [220, 20, 140, 285, 48, 185, 335, 90];
const LIGHTNESSES = [48, 32, 66, 56]; // percent; each round through the hues takes the next one

function lineColour(index) {
  const hue = HUES[index % HUES.length];
  const round = Math.floor(index / HUES.length);
  return `hsl(${hue} 70% ${LIGHTNESSES[round % LIGHTNESSES.length]}%)`;
}

// A dot in the colour of a chart's line, for a legend.
export function swatch(lineIndex) {
  const element = h("span.swatch");
  element.style.background = lineColour(lineIndex);
  return element;
}

// Draw `lines`, each a list of [x, y]. The element's method `moveCursor(x)` puts a vertical line at x. The options are:
//   label    the chart's name for screen readers
//   formatY  a function from y to its label on the axis
//   scale    "tight" fits the y axis to the data, "zero" also includes 0, "log" is logarithmic if every y is above 0
//   onSeek   if given, it is called with x when the user clicks or drags on the chart
export function chart(lines, { label, formatY = (y) => formatNumber(y, 3), scale = "tight", onSeek }) {
  const points = lines.flat();
  const xAxis = horizontalAxis(points.map(([x]) => x));
  const yAxis = verticalAxis(points.map(([, y]) => y), scale);

  const paths = lines.map((line, index) => {
    if (line.length === 0) return null;
    const coordinates = line.map(([x, y]) => `${xAxis.toSvg(x).toFixed(1)} ${yAxis.toSvg(y).toFixed(1)}`);
    const d = `M${coordinates.join("L")}h0`; // the final segment of length 0 makes a single point show as a dot
    return svg("path", { d, stroke: lineColour(index), class: line.length > 1 ? "line" : "line dot" });
  });
  const grid = svg("path", { class: "grid", d: `M0 0H${SIZE}M0 ${SIZE / 2}H${SIZE}M0 ${SIZE}H${SIZE}` });
  const cursor = svg("path", { class: "cursor" });
  const attributes = { viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: "none", role: "img", "aria-label": label };
  const plot = svg("svg", attributes, grid, paths, cursor);

  function seekToPointer(event) {
    if (!event.buttons) return;
    const box = plot.getBoundingClientRect();
    onSeek(xAxis.valueAt((event.clientX - box.x) / box.width));
  }
  if (onSeek) {
    plot.addEventListener("pointerdown", seekToPointer);
    plot.addEventListener("pointermove", seekToPointer);
    plot.classList.add("seekable");
  }

  const element = h("div.chart", {},
    h("div.axis.y", {}, yAxis.ticks.map((y) => h("span", {}, formatY(y)))),
    plot,
    h("div.axis.x", {}, xAxis.ticks.map((x) => h("span", {}, formatCount(x)))),
  );
  element.moveCursor = (x) => cursor.setAttribute("d", `M${xAxis.toSvg(x)} 0V${SIZE}`);
  return element;
}

// An axis has `ticks`, the values to label, and `toSvg(value)`. This one's `valueAt` takes a fraction of its width.
function horizontalAxis(values) {
  const { low, high } = extent(values);
  return {
    ticks: low === high ? [low] : [low, high],
    toSvg: (x) => (high > low ? (SIZE * (x - low)) / (high - low) : SIZE / 2),
    valueAt: (fraction) => low + fraction * (high - low),
  };
}

function verticalAxis(values, scale) {
  const isLog = scale === "log" && values.every((y) => y > 0);
  const transform = (y) => (isLog ? Math.log(y) : Number(y));
  const inverse = (position) => (isLog ? Math.exp(position) : position);

  const positions = values.map(transform);
  if (scale === "zero") positions.push(0);
  let { low, high } = extent(positions);
  if (low === high) {
    // A flat line gets room on both sides, except that an axis from zero does not go below it.
    high += 1;
    if (scale !== "zero") low -= 1;
  }
  return {
    ticks: [high, (high + low) / 2, low].map(inverse),
    toSvg: (y) => (SIZE * (high - transform(y))) / (high - low), // an SVG's y grows downward
  };
}

// This is a loop because Math.min(...values) overflows the stack on a long list.
function extent(values) {
  let low = Infinity;
  let high = -Infinity;
  for (const value of values) {
    low = Math.min(low, value);
    high = Math.max(high, value);
  }
  return { low, high };
}
