// The list of runs, and one run as it goes.
import { act, api, path, poll } from "./api.js";
import { chart, swatch } from "./chart.js";
import { address, badge, card, h, notice, region, table } from "./dom.js";
import { bytes, count, date, figure, percent, t } from "./language.js";

const CHARTS = {
  train: [["loss", "val_loss"], ["samples_per_s"], ["data_wait"], ["val_action_error"]],
  ppo: [["episode_return"], ["samples_per_s"], ["policy_loss"], ["value_loss"], ["entropy"], ["kl"]],
};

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
  const refresh = async () => list.show(await api("runs"));
  await refresh();
  poll(signal, 2, refresh);
  return [h("h1", {}, t("nav.runs")), list];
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

function facts({ refs, folder, resumed_from, settings }) {
  const pinned = (ref) => h("div", {}, ref.slice(0, -65).split("/").at(-1), " ", h("code", { title: ref }, ref.slice(-64)));
  const model = settings.env ?? [settings.policy, settings.size].filter(Boolean).join(", ");
  const entries = [["run.versions", refs.length > 0 && refs.map(pinned)], [settings.env ? "run.env" : "policy", model], ["run.folder", h("code", {}, folder)], ["run.origin", resumed_from && h("code", {}, resumed_from)]];
  return h("dl.facts", {}, entries.filter(([, value]) => value).map(([key, value]) => [h("dt", {}, t(key)), h("dd", {}, value)]));
}

export async function runPage(signal, name) {
  const route = path("runs", name);
  const ask = (what) => act(async () => update(await api(`${route}/${what}`, "POST")));
  const [stop, kill, resume] = ["stop", "kill", "resume"].map(ask);
  const heading = region((run) => [
    h("div.row.spread.heading", {},
      h("h1", {}, h("a", { href: address("runs") }, t("nav.runs")), " / ", run.job_name, " ", stateBadge(run)),
      ["starting", "running"].includes(run.state) && h("button.danger", { id: "action", onclick: stop }, t("run.stop")),
      ["stopped", "crashed"].includes(run.state) && h("button.primary", { id: "action", onclick: resume }, t(run.saved ? "run.resume" : "run.restart")),
      run.state === "stopping" && h("button.plain", { onclick: kill }, t("run.kill")),
    ),
    (run.error || run.cause) && notice("bad", h("span.reason", {}, h("b", {}, t("run.why")), " ", run.cause ? t(`cause.${run.cause}`, { name: run.error }) : run.error)),
  ]);
  const [steps, plots, about] = [region(progress), region(charts), region(facts)];
  const columns = [["checkpoint.step", ({ step }) => count(step)], ["size", (checkpoint) => bytes(checkpoint.bytes), "number"]];
  const checkpoints = region((all) => (all.length ? table(columns, all.toReversed()) : h("p.faint", {}, t("run.no_checkpoints"))));
  const log = h("pre.log", { tabindex: 0, "aria-label": t("run.log") });

  function update(run) {
    const { job_name, state, error, cause, settings, step, command, curves, refs, folder, resumed_from } = run;
    heading.show({ job_name, state, error, cause, saved: Boolean(run.checkpoints.length || resumed_from) });
    steps.show({ settings, step });
    plots.show({ command, curves });
    about.show({ refs, folder, resumed_from, settings });
    checkpoints.show(run.checkpoints);
    const following = log.scrollTop + log.clientHeight >= log.scrollHeight - 8;
    if (log.textContent !== run.log) log.textContent = run.log;
    if (following) requestAnimationFrame(() => (log.scrollTop = log.scrollHeight));
  }

  update(await api(route));
  poll(signal, 1, async () => update(await api(route)));
  return [heading, card(null, steps), plots, h("div.columns", {}, card(t("run.about"), about), card(t("run.checkpoints"), h("div.scroll", {}, checkpoints))), card(t("run.log"), log)];
}
