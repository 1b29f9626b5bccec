"""PPO on classic control beside Stable-Baselines3, on 2048, and on an imitation policy."""

import subprocess
import sys
import time
from dataclasses import asdict

import gymnasium
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.datasets import WORK
from benchmarks.measure import Result, in_turns, rate
from examples import ppo_2048
from roboshard import pipeline
from roboshard.config import settings
from roboshard.train import fit, load_policy
from roboshard.train.demo.record import record
from roboshard.train.deploy.evaluation import evaluate
from roboshard.train.rl import PPOTrainer
from roboshard.train.rl.config import PPOConfig, RunConfig, tuned
from roboshard.train.rl.run import run_ppo
from testkit.support import metrics

SEEDS = (0, 1, 2)
BRIEF = 700  # steps of imitation, where the demo takes 1,400
_TIMED = 16_384  # steps


def _speeds(env):
    """Steps a second, learning included, with the same settings and the same two networks of 64 by 64."""
    config, count = settings.parse(PPOConfig, tuned(env, False)), settings.parse(RunConfig, tuned(env, False)).num_envs
    names = {"n_steps": "rollout_steps", "batch_size": "minibatch", "n_epochs": "epochs", "gamma": "gamma"}
    names |= {"gae_lambda": "lam", "clip_range": "clip", "ent_coef": "entropy_coef", "learning_rate": "lr"}

    def ours():
        trainer = PPOTrainer(gymnasium.make_vec(env, count, "sync"), **asdict(config))
        return rate(lambda: trainer.learn(_TIMED)["step"])

    def theirs():
        options = {name: getattr(config, key) for name, key in names.items()}
        model = PPO("MlpPolicy", make_vec_env(env, count), device="cpu", **options)
        return rate(lambda: model.learn(_TIMED).num_timesteps)

    return in_turns(3, ours, theirs)


def control():
    for env, steps, target in (("CartPole-v1", 100_000, 475), ("Pendulum-v1", 200_000, -250)):
        for seed in SEEDS:
            run = run_ppo({"env": env, "steps": steps, "seed": seed, "output": WORK / f"{env}-{seed}"}).run
            rows = [row for row in metrics(run) if row["episodes"] >= 100]
            first = next((f"first at step {row['step']:,}" for row in rows if row["episode_return"] >= target), "")
            what = f"{env}, seed {seed}: the last 100 episodes of {steps:,} steps"
            yield Result(what, first, "", rows[-1]["episode_return"], at_least=target, unit="")
        ours, theirs = _speeds(env)
        yield Result(
            env, f"{ours:,.0f} steps/s", f"Stable-Baselines3: {theirs:,.0f} steps/s", ours / theirs, at_least=1
        )


def game():
    chance, _ = ppo_2048.play(ppo_2048.random_move)
    for seed in SEEDS:
        trainer = ppo_2048.make_trainer(seed)
        trainer.learn(ppo_2048.STEPS)
        score, tile = ppo_2048.play(trainer.agent)
        ours = f"{score:,.0f} in 200 games, with a tile of {tile}"
        yield Result(f"2048, seed {seed}", ours, f"random play: {chance:,.0f}", score / chance, at_least=2)


def _success(run, **options):
    return 100 * evaluate(load_policy(run, **options), episodes=100).success_rate


def fine_tuning():
    record(WORK / "tabletop-video", 600)
    data = pipeline.build(WORK / "tabletop-video", WORK / "tabletop", image_size="native", progress=False)
    brief = {"size": "tiny", "steps": BRIEF, "eval_freq": 0}
    for seed in SEEDS:
        imitated = fit(data, WORK / f"imitated-{seed}", seed=seed, **brief).run
        # A fine-tuned policy plays one action of each chunk, so that way of playing is tried on the first one too.
        before, start = max(_success(imitated), _success(imitated, action_steps=1)), time.perf_counter()
        improved = run_ppo({"init": imitated, "seed": seed, "output": WORK / f"improved-{seed}"}).run
        seconds, after = time.perf_counter() - start, _success(improved)
        ours = f"{after:.0f}% of 100 unseen starts, after {seconds:.0f} s"
        yield Result(
            f"fine-tuning, seed {seed}", ours, f"before: {before:.0f}%", after - before, at_least=20, unit=" points"
        )
    command = [sys.executable, "-m", "roboshard", "collect", improved, data.store, "--episodes", "200"]
    collected = subprocess.check_output(command, text=True).strip()
    again = fit(collected, WORK / "again", size="tiny", steps=1400, eval_freq=0, advantage_temperature=2).run
    ours = "600 demonstrations and 200 rollouts, weighed by advantage"
    yield Result("training on the collected version", ours, "", _success(again), at_least=80, unit="%")
