// The page of one training run: its state, charts, checkpoints, log and settings, and buttons to stop and resume it.
import { askToConfirm, asyncHandler, poll } from "./actions.js";
import { apiRoute, read, sendChange } from "./api.js";
import { card, h, notice, pageUrl, region, table } from "./dom.js";
import { errorMessage, messageWithDetail } from "./errors.js";
import { formatBytes, formatCount } from "./format.js";
import { t } from "./language.js";
import { mergeCurves, runCharts } from "./run-charts.js";
import { runProgress, startDate, stateBadge } from "./run-list.js";

const POLL_SECONDS = 1;
const VERSION_ID_LENGTH = 64;
const LOG_END_TOLERANCE = 8; // pixels from the log's end within which it keeps scrolling to new lines

export async function runPage(signal, runName) {
  const route = apiRoute("runs", runName);
  let curves = {};
  let cursor = ""; // tells the server how much of the metrics `curves` has, so that it sends only the rest
  let lastRefresh = Promise.resolve();

  const post = (action) => sendChange(`${route}/${action}`, "POST");
  const stop = asyncHandler(async () => {
    // The server decides whether a stop would lose progress, because what this page knows may be out of date.
    const answer = await post("stop");
    if (answer.needs_confirming) {
      const isConfirmed = await askToConfirm(t("run.stop.unsaved"), t("run.stop.anyway"));
      if (isConfirmed) await post("stop?confirmed=true");
    }
    await refresh();
  });
  const kill = asyncHandler(async () => {
    const isConfirmed = await askToConfirm(t("run.kill.question"), t("run.kill.yes"));
    if (isConfirmed) await post("kill");
    await refresh();
  });
  const resume = asyncHandler(async () => {
    await post("resume");
    await refresh();
  });

  // Both buttons are always there, so that a change of state never puts one under a pointer that aimed at the other.
  const stopButton = h("button.danger", { onclick: stop }, t("run.stop"));
  const resumeButton = h("button.primary.resume", { onclick: resume });
  const heading = region(runHeading);
  const progress = region(runProgress);
  const notices = region((status) => statusNotices(status, kill));
  const charts = region(runCharts);
  const details = region(detailsList);
  const checkpoints = region(checkpointsTable);
  const settingsView = region(settingsList);
  const log = h("pre.log", { tabindex: 0, "aria-label": t("run.log") });

  // Each region gets only the data that it draws, so that it is not redrawn when something else changes.
  function showRun(run) {
    const { job_name, state, error, cause, settings, step, command, refs, folder, resumed_from, started } = run;
    const isInterrupted = state === "stopped" || state === "crashed";
    const wouldCrashAgain = willCrashAgain(run);
    const wouldStartOver = isInterrupted && run.checkpoints.length === 0 && !resumed_from;
    stopButton.disabled = state !== "starting" && state !== "running";
    resumeButton.disabled = !isInterrupted || wouldCrashAgain || Boolean(run.obstacle);
    resumeButton.textContent = wouldStartOver ? t("run.restart") : t("run.resume");

    heading.show({ job_name, state });
    progress.show({ settings, step });
    notices.show({ state, error, cause, wouldCrashAgain, obstacle: isInterrupted && run.obstacle });
    charts.show({ command, curves });
    details.show({ refs, folder, resumed_from, settings, started });
    checkpoints.show(run.checkpoints);
    settingsView.show(settings);
    showLog(log, run.log);
  }

  async function fetchAndShow() {
    const run = await read(`${route}?cursor=${cursor}`);
    curves = mergeCurves(curves, run.curves);
    cursor = run.curves.cursor;
    showRun(run);
  }

  // Refreshes run one after another, because each needs the cursor from the one before it.
  function refresh() {
    const previousSettled = lastRefresh.catch(() => {});
    lastRefresh = previousSettled.then(fetchAndShow);
    return lastRefresh;
  }

  await refresh();
  poll(signal, POLL_SECONDS, refresh);
  return [
    h("div.row.spread.heading", {}, heading, h("div.row", {}, stopButton, resumeButton)),
    card(null, progress, notices),
    charts,
    h("div.columns", {},
      card(t("run.about"), details),
      card(t("run.checkpoints"), h("div.scroll", {}, checkpoints)),
    ),
    card(t("run.log"), log),
    card(t("run.settings"), settingsView),
  ];
}

// Whether a resume would end as the run did: its loss was not finite, or its settings were refused before it began.
function willCrashAgain(run) {
  const neverBegan = Object.keys(run.settings).length === 0;
  return run.cause === "diverged" || (run.cause === "settings" && neverBegan);
}

function runHeading(run) {
  return h("h1", {}, h("a", { href: pageUrl("runs") }, t("nav.runs")), " / ", run.job_name, " ", stateBadge(run));
}

// `cause` and `error` say why the run crashed. `obstacle` is an error that keeps it from being resumed.
function statusNotices({ state, cause, error, wouldCrashAgain, obstacle }, onKill) {
  const killButton = h("button", { onclick: onKill }, t("run.kill"));
  const newRunLink = h("a.button", { href: pageUrl("new") }, t("nav.new"));
  return [
    state === "stopping" && notice("warn", h("span", {}, t("run.stopping")), killButton),
    cause && notice("bad", messageWithDetail(`cause.${cause}`, error), wouldCrashAgain && newRunLink),
    obstacle && notice("warn", errorMessage(obstacle)),
  ];
}

function detailsList(run) {
  const { refs, folder, resumed_from, settings } = run;
  const entry = (label, value) => value && [h("dt", {}, label), h("dd", {}, value)];
  const model = [settings.policy, settings.size].filter(Boolean).join(", ");
  return h("dl.facts", {},
    refs.length > 0 && entry(t("run.versions"), refs.map(versionLine)),
    settings.env ? entry(t("run.env"), settings.env) : entry(t("policy"), model),
    entry(t("started"), startDate(run)),
    entry(t("run.folder"), h("code", {}, folder)),
    resumed_from && entry(t("run.origin"), h("code", {}, resumed_from)),
  );
}

// `ref` is PATH/STORE@ID.
function versionLine(ref) {
  const versionId = ref.slice(-VERSION_ID_LENGTH);
  const storePath = ref.slice(0, -(VERSION_ID_LENGTH + "@".length));
  const storeName = storePath.split("/").at(-1);
  return h("div", {}, storeName, " ", h("code", { title: ref }, versionId));
}

function checkpointsTable(checkpoints) {
  if (checkpoints.length === 0) return h("p.faint", {}, t("run.no_checkpoints"));
  const columns = [
    { heading: "checkpoint.step", cell: (checkpoint) => formatCount(checkpoint.step) },
    { heading: "size", cell: (checkpoint) => formatBytes(checkpoint.bytes), className: "number" },
  ];
  return table(columns, checkpoints.toReversed());
}

// Every setting that has a value. The data loader's, which are nested under `loader`, are listed with the others.
function settingsList(settings) {
  const entries = [];
  for (const [name, value] of Object.entries({ ...settings, ...settings.loader })) {
    if (name === "loader" || value == null) continue;
    const text = typeof value === "string" ? value : JSON.stringify(value);
    entries.push(h("dt", {}, h("code", {}, name)), h("dd", {}, text));
  }
  return h("dl.settings", {}, entries);
}

// The log follows new lines, unless the user has scrolled up.
function showLog(element, text) {
  const isAtEnd = element.scrollTop + element.clientHeight >= element.scrollHeight - LOG_END_TOLERANCE;
  if (element.textContent !== text) element.textContent = text;
  if (isAtEnd) {
    requestAnimationFrame(() => {
      element.scrollTop = element.scrollHeight;
    });
  }
}
