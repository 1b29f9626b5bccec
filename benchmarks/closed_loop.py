"""From video to shards to a policy that does the demo task. It draws docs/reference/curves.svg."""

import time

import gymnasium
import matplotlib
from matplotlib.figure import Figure

from benchmarks.datasets import ROOT, WORK
from benchmarks.measure import Result
from roboshard import pipeline
from roboshard.train import fit, load_policy
from roboshard.train.demo.record import record
from roboshard.train.deploy.evaluation import UNSEEN, evaluate, make_env, play
from roboshard.train.policies import Act, Flow
from roboshard.train.tabletop import BLOCKS, ENV_ID
from testkit.support import metrics

EPISODES, STEPS, BATCH, EVERY = 2000, 1500, 32, 300


class _Shuffled:
    """Each sample trains on the pictures of its neighbour in the shuffled batch."""

    def loss(self, batch):
        return super().loss(batch | {"image": batch["image"].roll(1, 0)})


class ShuffledAct(_Shuffled, Act):
    pass


class ShuffledFlow(_Shuffled, Flow):
    pass


class _Told(gymnasium.Wrapper):
    """The block that counts is `target`, and the instruction names `named`."""

    def __init__(self, target, named):
        super().__init__(make_env(ENV_ID))
        self._target, self._words = target, {"instruction": f"pick up the {named} block"}

    def reset(self, *, seed):
        observation, info = self.env.reset(seed=seed, options={"target": self._target})
        return observation | self._words, info

    def step(self, action):
        observation, *rest = self.env.step(action)
        return observation | self._words, *rest


def share_picked(policy, pairs):
    """In percent, over the same 34 unseen scenes for each (target, named)."""
    envs = [_Told(*pair) for pair in pairs]
    picked = [list(play(env, policy, UNSEEN + scene))[-1].success for env in envs for scene in range(34)]
    return 100 * sum(picked) / len(picked)


def draw(curves):
    figure = Figure(figsize=(9, 3), layout="constrained")
    errors, successes = figure.subplots(1, 2)
    for (name, shuffled), (rows, scores) in curves.items():
        style = {"color": {"act": "C0", "flow": "C1"}[name], "linestyle": "--" if shuffled else "-", "marker": "."}
        errors.plot(*zip(*rows, strict=True), **style, label=name + ", shuffled pictures" * shuffled)
        successes.plot(list(scores), list(scores.values()), **style)
    errors.set(xlabel="step", ylabel="validation action error", ylim=0)
    successes.set(xlabel="step", ylabel="success, %", ylim=(-3, 103))
    errors.legend(frameon=False, fontsize="small")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "roboshard"}):
        figure.savefig(ROOT / "docs/reference/curves.svg", metadata={"Date": None, "Creator": None})


def closed_loop():
    record(WORK / "tabletop-video", EPISODES)
    data = pipeline.build(WORK / "tabletop-video", WORK / "tabletop", image_size="native", progress=False)
    options = {"size": "tiny", "text_encoder": "words", "steps": STEPS, "batch_size": BATCH}
    options |= {"save_freq": EVERY, "eval_freq": EVERY // 2, "eval_samples": 512}
    curves = {}
    for name, shuffled in ((name, shuffled) for name in ("act", "flow") for shuffled in (False, True)):
        policy, start = f"{__name__}:Shuffled{name.title()}" if shuffled else name, time.perf_counter()
        run = fit(data, WORK / f"run-{len(curves)}", policy=policy, **options).run
        seconds = time.perf_counter() - start
        scores = {
            step: 100 * evaluate(load_policy(f"{run}@{step}"), episodes=100 if step == STEPS else 20).success_rate
            for step in range(EVERY, STEPS + 1, EVERY)
        }
        rows = metrics(run)
        curves[name, shuffled] = [(row["step"], row["val_action_error"]) for row in rows if "val_loss" in row], scores
        if shuffled:
            yield Result(f"{name} on shuffled pictures", "100 unseen starts", "", scores[STEPS], at_most=20, unit="%")
            continue
        yield Result(f"{name}: success", "100 unseen starts", "", scores[STEPS], at_least=80, unit="%")
        yield Result(f"{name}: training", f"{STEPS:,} steps of {BATCH}", "", seconds, at_most=600, unit=" s")
        wait = 100 * sum(row["data_wait"] for row in rows) / len(rows)
        yield Result(f"{name}: data_wait", f"{1e3 * seconds / STEPS:.0f} ms a step", "", wait, at_most=1, unit="%")
        colours, robot = list(BLOCKS), load_policy(run)
        told = share_picked(robot, zip(colours, colours, strict=True))
        misled = share_picked(robot, zip(colours, colours[1:] + colours[:1], strict=True))
        yield Result(f"{name}: picks a block when it is named", "34 scenes x 3", "", told, at_least=80, unit="%")
        yield Result(f"{name}: picks it when another is named", "34 scenes x 3", "", misled, at_most=5, unit="%")
    draw(curves)
