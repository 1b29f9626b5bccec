// The list of runs, and one run as it goes.
import { act, confirmed, explained, explainedError, poll } from "./actions.js";
import { change, path, read } from "./api.js";
import { chart, swatch } from "./chart.js";
import { address, badge, card, h, notice, region, table } from "./dom.js";
import { bytes, count, date, figure, percent, t } from "./language.js";

const CHARTS = {
  train: [["loss", "val_loss"], ["samples_per_s"], ["data_wait"], ["val_action_error"]],
  ppo: [["episode_return"], ["samples_per_s"], ["policy_loss"], ["value_loss"], ["entropy"], ["kl"]],
};
const POINTS = 400; // of a curve

const format = (key) => (key === "data_wait" ? percent : (value) => figure(value, 3));
const stateBadge = (run) => badge(run.state, t(`state.${run.state}`));

function progress(run) {
  const steps = Number(run.settings.steps);
  return steps ? h("div.steps", {}, h("progress", { max: steps, value: run.step }), t("run.steps", { step: run.step, steps })) : "–";
}

export async function runsPage(signal) {
  const columns = [
    ["run", (run) => [h("a", { href: address("runs", run.name) }, run.job_name), h("div.faint", {}, run.name)], "wide text"],
    ["state", stateBadge],
    ["progress", progress],
    ["metric.loss", (run) => figure(run.latest.loss, 3), "number"],
    ["metric.samples_per_s", (run) => figure(run.latest.samples_per_s, 3), "number"],
    ["started", (run) => date(1000 * run.started)],
  ];
  const none = () => h("div.empty", {}, h("h3", {}, t("runs.none")), h("a.button.primary", { href: address("new") }, t("nav.new")));
  const list = region((runs) => card(null, runs.length ? table(columns, runs) : none()));
  const refresh = async () => list.show(await read("runs"));
  await refresh();
  poll(signal, 2, refresh);
  return [h("h1", {}, t("nav.runs")), list];
}

// With the new points, and only the last of those that would be drawn in one place.
function extended(curves, { points, follows }) {
  const joined = follows ? { ...curves } : {};
  for (const [key, added] of Object.entries(points)) {
    const all = [...(joined[key] ?? []), ...added];
    const width = 2 ** Math.ceil(Math.log2(Math.max(1, (all.at(-1)[0] - all[0][0]) / POINTS)));
    joined[key] = all.filter(([step], place) => !place || Math.floor(step / width) !== Math.floor(all[place + 1]?.[0] / width));
  }
  return joined;
}

function charts({ command, curves }) {
  const drawn = (CHARTS[command] ?? []).filter(([key]) => curves[key]).map((keys) => {
    const [first, shown] = [keys[0], keys.filter((key) => curves[key])];
    const scale = first === "loss" ? "log" : command === "train" ? "zero" : "tight";
    const title = [t(`metric.${first}`), h("b.latest", {}, format(first)(curves[first].at(-1)[1]))];
    const plot = chart(shown.map((key) => curves[key]), { label: t(`metric.${first}`), format: format(first), scale });
    return card(title, plot, shown.length > 1 && h("div.legend.brief", {}, shown.map((key, place) => h("span", {}, swatch(place), t(`metric.${key}`)))));
  });
  return drawn.length ? h("div.columns", {}, drawn) : card(null, h("p.faint", {}, t("run.no_metrics")));
}

function facts({ refs, folder, resumed_from, settings, started }) {
  const pinned = (ref) => h("div", {}, ref.slice(0, -65).split("/").at(-1), " ", h("code", { title: ref }, ref.slice(-64)));
  const model = settings.env ?? [settings.policy, settings.size].filter(Boolean).join(", ");
  const entries = [["run.versions", refs.length > 0 && refs.map(pinned)], [settings.env ? "run.env" : "policy", model], ["started", date(1000 * started)], ["run.folder", h("code", {}, folder)], ["run.origin", resumed_from && h("code", {}, resumed_from)]];
  return h("dl.facts", {}, entries.filter(([, value]) => value).map(([key, value]) => [h("dt", {}, t(key)), h("dd", {}, value)]));
}

function settingsList(settings) {
  const given = Object.entries({ ...settings, ...settings.loader }).filter(([key, value]) => key !== "loader" && value != null);
  const entry = ([key, value]) => [h("dt", {}, h("code", {}, key)), h("dd", {}, typeof value === "string" ? value : JSON.stringify(value))];
  return h("dl.settings", {}, given.map(entry));
}

// Going on would only end the same way, if the run's numbers were not finite or it never got past its settings.
const isHopeless = (run) => run.cause === "diverged" || (run.cause === "settings" && !Object.keys(run.settings).length);

export async function runPage(signal, name) {
  const route = path("runs", name);
  let [curves, cursor, latest] = [{}, ""];

  const ask = (work) => act(async () => (await work(), refresh()));
  const post = (what) => change(`${route}/${what}`, "POST");
  const stop = ask(async () => (await post("stop")).needs_confirming && (await confirmed(t("run.stop.unsaved"), t("run.stop.anyway"))) && post("stop?confirmed=true"));
  const kill = ask(async () => (await confirmed(t("run.kill.question"), t("run.kill.yes"))) && post("kill"));
  // Each button has a place of its own, so a change of state never puts another under the pointer.
  const stopButton = h("button.danger", { onclick: stop }, t("run.stop"));
  const resumeButton = h("button.primary.resume", { onclick: ask(() => post("resume")) });
  const title = region((run) => h("h1", {}, h("a", { href: address("runs") }, t("nav.runs")), " / ", run.job_name, " ", stateBadge(run)));
  const news = region((run) => [
    run.state === "stopping" && notice("warn", h("span", {}, t("run.stopping")), h("button", { onclick: kill }, t("run.kill"))),
    run.cause && notice("bad", explained(`cause.${run.cause}`, run.error), run.hopeless && h("a.button", { href: address("new") }, t("nav.new"))),
    run.obstacle && notice("warn", explainedError(run.obstacle)),
  ]);
  const [steps, plots, about, settingsShown] = [progress, charts, facts, settingsList].map(region);
  const columns = [["checkpoint.step", ({ step }) => count(step)], ["size", (checkpoint) => bytes(checkpoint.bytes), "number"]];
  const checkpoints = region((all) => (all.length ? table(columns, all.toReversed()) : h("p.faint", {}, t("run.no_checkpoints"))));
  const log = h("pre.log", { tabindex: 0, "aria-label": t("run.log") });

  function update(run) {
    const { job_name, state, error, cause, settings, step, command, refs, folder, resumed_from } = run;
    const [hasEnded, hopeless] = [["stopped", "crashed"].includes(state), isHopeless(run)];
    stopButton.disabled = !["starting", "running"].includes(state);
    resumeButton.disabled = !hasEnded || hopeless || Boolean(run.obstacle);
    resumeButton.textContent = t(hasEnded && !run.checkpoints.length && !resumed_from ? "run.restart" : "run.resume");
    title.show({ job_name, state });
    news.show({ state, error, cause, hopeless, obstacle: hasEnded && run.obstacle });
    steps.show({ settings, step });
    plots.show({ command, curves });
    about.show({ refs, folder, resumed_from, settings, started: run.started });
    settingsShown.show(settings);
    checkpoints.show(run.checkpoints);
    const following = log.scrollTop + log.clientHeight >= log.scrollHeight - 8;
    if (log.textContent !== run.log) log.textContent = run.log;
    if (following) requestAnimationFrame(() => (log.scrollTop = log.scrollHeight));
  }

  // One after the other, since each goes on from the cursor of the one before.
  function refresh() {
    const earlier = latest?.catch(() => {});
    latest = (async () => {
      await earlier;
      const run = await read(`${route}?cursor=${cursor}`);
      [curves, cursor] = [extended(curves, run.curves), run.curves.cursor];
      update(run);
    })();
    return latest;
  }

  await refresh();
  poll(signal, 1, refresh);
  return [
    h("div.row.spread.heading", {}, title, h("div.row", {}, stopButton, resumeButton)),
    card(null, steps, news),
    plots,
    h("div.columns", {}, card(t("run.about"), about), card(t("run.checkpoints"), h("div.scroll", {}, checkpoints))),
    card(t("run.log"), log),
    card(t("run.settings"), settingsShown),
  ];
}
