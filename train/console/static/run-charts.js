// The charts on a run's page. `curves` maps each metric's name to its points, a list of [step, value].
import { chart, swatch } from "./chart.js";
import { card, h } from "./dom.js";
import { formatNumber, formatPercent } from "./format.js";
import { t } from "./language.js";

// The charts for a run of `roboshard train`, and of `roboshard ppo`. A chart is titled after its first metric.
const CHARTS_BY_COMMAND = {
  train: [
    { metrics: ["loss", "val_loss"], scale: "log" },
    { metrics: ["samples_per_s"], scale: "zero" },
    { metrics: ["data_wait"], scale: "zero", format: formatPercent },
    { metrics: ["val_action_error"], scale: "zero" },
  ],
  ppo: [
    { metrics: ["episode_return"] },
    { metrics: ["samples_per_s"] },
    { metrics: ["policy_loss"] },
    { metrics: ["value_loss"] },
    { metrics: ["entropy"] },
    { metrics: ["kl"] },
  ],
};
const MAX_POINTS = 400; // of one curve, roughly

// The curves after a poll. The server's new `points` continue them if `follows` is true, and otherwise replace them.
export function mergeCurves(curves, { points, follows }) {
  const merged = follows ? { ...curves } : {};
  for (const [metric, newPoints] of Object.entries(points)) {
    const oldPoints = merged[metric] ?? [];
    merged[metric] = downsample([...oldPoints, ...newPoints]);
  }
  return merged;
}

// Divide the steps into buckets, and keep the last point of each, and the very first point. The buckets' width is a
// power of two, so that their edges stay where they are as the curve grows.
function downsample(points) {
  const [firstStep] = points[0];
  const [lastStep] = points.at(-1);
  const stepsPerPoint = Math.max(1, (lastStep - firstStep) / MAX_POINTS);
  const bucketWidth = 2 ** Math.ceil(Math.log2(stepsPerPoint));
  const bucketOf = ([step]) => Math.floor(step / bucketWidth);
  return points.filter((point, index) => {
    const isEndpoint = index === 0 || index === points.length - 1;
    return isEndpoint || bucketOf(point) !== bucketOf(points[index + 1]);
  });
}

export function runCharts({ command, curves }) {
  const charts = CHARTS_BY_COMMAND[command] ?? [];
  const chartsWithData = charts.filter(({ metrics }) => curves[metrics[0]]);
  if (chartsWithData.length === 0) return card(null, h("p.faint", {}, t("run.no_metrics")));
  return h("div.columns", {}, chartsWithData.map((options) => chartCard(curves, options)));
}

function chartCard(curves, { metrics, scale = "tight", format = (value) => formatNumber(value, 3) }) {
  const title = t(`metric.${metrics[0]}`);
  const [, latestValue] = curves[metrics[0]].at(-1);
  const drawnMetrics = metrics.filter((metric) => curves[metric]);
  const lines = drawnMetrics.map((metric) => curves[metric]);
  const legendEntries = drawnMetrics.map((metric, index) => h("span", {}, swatch(index), t(`metric.${metric}`)));
  return card(
    [title, h("b.latest", {}, format(latestValue))],
    chart(lines, { label: title, formatY: format, scale }),
    drawnMetrics.length > 1 && h("div.legend.brief", {}, legendEntries),
  );
}
