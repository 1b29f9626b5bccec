// The page that lists all training runs, and the parts of it that a run's own page uses too.
import { poll } from "./actions.js";
import { read } from "./api.js";
import { badge, card, h, pageUrl, region, table } from "./dom.js";
import { NO_VALUE, formatDate, formatNumber } from "./format.js";
import { t } from "./language.js";

const POLL_SECONDS = 2;

const COLUMNS = [
  { heading: "run", cell: nameCell, className: "wide text" },
  { heading: "state", cell: stateBadge },
  { heading: "progress", cell: runProgress },
  { heading: "metric.loss", cell: (run) => formatNumber(run.latest.loss, 3), className: "number" },
  { heading: "metric.samples_per_s", cell: (run) => formatNumber(run.latest.samples_per_s, 3), className: "number" },
  { heading: "started", cell: startDate },
];

export async function runListPage(signal) {
  const list = region((runs) => card(null, runs.length > 0 ? table(COLUMNS, runs) : noRunsHelp()));
  const refresh = async () => list.show(await read("runs"));
  await refresh();
  poll(signal, POLL_SECONDS, refresh);
  return [h("h1", {}, t("nav.runs")), list];
}

export function stateBadge({ state }) {
  return badge(state, t(`state.${state}`));
}

// `started` is in seconds since 1970.
export function startDate({ started }) {
  return formatDate(1000 * started);
}

// A run that is still starting has no settings yet, and so no bar.
export function runProgress({ settings, step }) {
  const steps = Number(settings.steps);
  if (!steps) return NO_VALUE;
  return h("div.steps", {}, h("progress", { max: steps, value: step }), t("run.steps", { step, steps }));
}

function nameCell(run) {
  return [h("a", { href: pageUrl("runs", run.name) }, run.job_name), h("div.faint", {}, run.name)];
}

function noRunsHelp() {
  const newRunLink = h("a.button.primary", { href: pageUrl("new") }, t("nav.new"));
  return h("div.empty", {}, h("h3", {}, t("runs.none")), newRunLink);
}
