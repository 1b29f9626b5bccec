"""Judging a policy without a simulator: its chunks against recorded ones, from what a robot would have shown it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any

import numpy as np

from roboshard.cli.progress import Progress
from roboshard.errors import ConfigError
from roboshard.format.npy import Array
from roboshard.loaders.options import ViewOptions
from roboshard.loaders.views.actions import Actions
from roboshard.loaders.views.view import open_view
from roboshard.store.playback import Playback, RangeReader
from roboshard.store.version import Version
from roboshard.train.deploy.inference import Controller, Observation
from roboshard.transforms.normalization import Floats

_BATCH = 32
_DRAWN_EPISODES = 3
_DRAWN_CHUNKS = 40  # of each


@dataclass(frozen=True)
class Errors:
    """Mean absolute errors, in the recorded units."""

    policy: float
    still: float  # of a policy that stays where it is


@dataclass(frozen=True)
class OfflineScore:
    ref: str
    split: str
    samples: int
    mean: Errors
    by_dimension: list[tuple[str, Errors]]
    by_step: list[Errors]  # of the chunk

    def __str__(self) -> str:
        steps = [(f"step {step}", errors) for step, errors in enumerate(self.by_step)]
        rows = [("all", self.mean), *self.by_dimension, *steps[:: -(-len(steps) // 16)]]
        width = max(len(name) for name, _ in rows)
        heading = f"Mean absolute errors in the recorded units, on {self.samples:,} {self.split} samples of {self.ref}"
        lines = [f"{name:<{width}}{errors.policy:>12.4g}{errors.still:>15.4g}" for name, errors in rows]
        return "\n".join((heading, f"{'':<{width}}{'policy':>12}{'staying still':>15}", *lines))


@dataclass(frozen=True)
class Trace:
    """One episode, for a plot."""

    episode: int
    recorded: Floats  # (steps, A)
    chunks: list[tuple[Array, Floats]]  # the steps of each predicted chunk, and its actions


class Replay:
    """A version's steps, as a robot would show them to this policy.

    Args:
        controller: The policy.
        version: The recordings.
        stride: The steps that one of the policy's stands for.
        action_kind: "position" or "velocity", if the run was told. Otherwise each dimension is judged by itself.
    """

    def __init__(self, controller: Controller, version: Version, stride: int, action_kind: str | None) -> None:
        self._controller, self._version, self._stride = controller, version, stride
        preprocessor, spec = controller.preprocessor, controller.model.spec
        self._kept = sorted(preprocessor.action_order) or list(range(preprocessor.action.width))
        self._check()
        self.names = [version.manifest.action.names[place] for place in self._kept]
        self._layer = version.layer("clip") if spec.observe == "latents" or spec.text_encoder == "stored" else None
        view = open_view(version, str(version), ViewOptions(split="all", layer="clip" if self._layer else None))
        actions = Actions(view)
        moving = [place for place in self._kept if action_kind == "velocity" and not actions.is_gripper(place)]
        self._is_change = np.isin(self._kept, moving if action_kind else actions.changes())

    def _check(self) -> None:
        preprocessor, manifest = self._controller.preprocessor, self._version.manifest
        for track in ("state", "action"):
            trained, order = getattr(preprocessor, track).names, getattr(preprocessor, f"{track}_order")
            names = getattr(manifest, track).names
            if [names[place] for place in order or range(len(trained)) if place < len(names)] != trained:
                raise ConfigError(f"The policy's {track} is {trained}, and that of {self._version} is {names}.")
        if manifest.fps and preprocessor.fps and abs(manifest.fps / self._stride / preprocessor.fps - 1) > 0.001:
            found = f"The policy was trained on {preprocessor.fps * self._stride:g} fps"
            raise ConfigError(f"{found}, and {self._version} has {manifest.fps:g}.")

    def recorded(self, episode: Playback) -> Floats:
        """Its actions (steps, A) as the robot recorded them, which undoes a preset's gripper."""
        actions = episode.track("action")[:, self._kept]
        if gripper := self._controller.preprocessor.gripper:
            place, at_0, at_1 = gripper
            actions[:, place] = at_0 + (at_1 - at_0) * actions[:, place]
        return actions

    def still(self, recorded: Floats, step: int) -> Floats:
        """The action that moves nothing: no displacement or velocity, and else the last command again."""
        return np.where(self._is_change, 0, recorded[max(step - self._stride, 0)])

    def steps(self, episode: Playback) -> range:
        """Those that can be shown."""
        return range(0, episode.length, (self._layer and self._layer.stride) or 1)

    def chunk_steps(self, episode: Playback, step: int) -> Array:
        return np.arange(step, episode.length, self._stride)[: self._controller.model.spec.chunk]

    def _seen(self, episode: Playback, step: int) -> dict[str, Any]:
        fields = self._version.manifest.fields if self._controller.model.spec.cameras else ()
        (arrays,) = episode.fields([step], range(len(fields)))
        images = {}
        for field, array in zip(fields, arrays, strict=True):
            images[field.camera.name] = np.zeros(field.shape, field.dtype) if array is None else array
        tracks = {name: episode.track(name)[step] for name in self._controller.preprocessor.track_widths}
        return {"images": images, "state": episode.track("state")[step], **tracks}

    def _observation(self, episode: Playback, step: int) -> Observation:
        version, row = self._version, episode.start + step
        observation = self._seen(episode, step) | {"instruction": version.instructions_at(np.array([row]))[0]}
        earlier = range(step - self._stride, -1, -self._stride)[: self._controller.reach][::-1]
        observation["history"] = [self._seen(episode, at) | {"action": self.recorded(episode)[at]} for at in earlier]
        if self._layer and self._layer.text:
            observation["prompt_emb"] = version.prompt_embedding(self._layer.text, row)
        if self._controller.model.spec.observe == "latents":
            observation["latent"] = self._latent(episode, step)
        return observation

    def _latent(self, episode: Playback, step: int) -> Array:
        layer, spec = self._layer, self._controller.model.spec
        assert layer
        assert spec.latent_shape
        cameras, channels, times, *sides = spec.latent_shape
        if (stored := (len(layer.cameras), *layer.latent_shape(times))) != spec.latent_shape:
            raise ConfigError(f"The policy observes latents of {spec.latent_shape}, and the layer has {stored}.")
        entry, latent = episode.record(layer, step), np.zeros((cameras, channels, *sides), np.float32)
        with RangeReader(self._version, layer.shards) as reader:
            for camera in np.flatnonzero(entry["length"][:cameras]).tolist():
                latent[camera] = reader.latent(layer, entry, camera)[:, 0]
        return latent

    def predict(self, episode: Playback, steps: Sequence[int]) -> Iterator[Floats]:
        remaining = iter(steps)
        while batch := list(islice(remaining, _BATCH)):
            yield from self._controller.chunks([self._observation(episode, step) for step in batch])


def _episodes(version: Version, split: str) -> list[Playback]:
    numbers = version.numbers(split)
    if not len(numbers):
        raise ConfigError(f"{version} has no {split} episode. Pass --split all, or other --data.")
    return [Playback.of(version, number) for number in numbers.tolist()]


def score(replay: Replay, version: Version, split: str, samples: int) -> OfflineScore:
    """On so many evenly spaced steps of the split."""
    episodes = _episodes(version, split)
    ends = np.cumsum([len(replay.steps(episode)) for episode in episodes])
    chosen = np.unique(np.linspace(0, ends[-1] - 1, min(samples, ends[-1])).round().astype(int))
    sums, counts = [], []
    with Progress("predicting", len(chosen), "samples") as progress:
        for place, own in groupby(chosen.tolist(), lambda sample: int(ends.searchsorted(sample, side="right"))):
            episode = episodes[place]
            steps = [replay.steps(episode)[sample - ends[place]] for sample in own]
            errors, real = _errors(replay, episode, steps)
            sums.append(errors)
            counts.append(real)
            progress.advance(len(steps))
    total, count = np.sum(sums, axis=0), np.sum(counts, axis=0)
    total, count = total[:, count > 0], count[count > 0]  # no episode may be as long as a chunk
    by_dimension = total.sum(axis=1) / count.sum()
    return OfflineScore(
        str(version),
        split,
        len(chosen),
        Errors(*by_dimension.mean(axis=1).tolist()),
        [(name, Errors(*pair)) for name, pair in zip(replay.names, by_dimension.T.tolist(), strict=True)],
        [Errors(*pair) for pair in (total.mean(axis=2) / count).T.tolist()],
    )


def _errors(replay: Replay, episode: Playback, steps: list[int]) -> tuple[Array, Array]:
    """The summed errors (policy or still, K, A), and for each step of the chunk how many are in them."""
    recorded = replay.recorded(episode)
    chunks = list(replay.predict(episode, steps))
    sums, counts = np.zeros((2, *chunks[0].shape)), np.zeros(len(chunks[0]), int)
    for step, chunk in zip(steps, chunks, strict=True):
        truth = recorded[replay.chunk_steps(episode, step)]
        sums[0, : len(truth)] += abs(chunk[: len(truth)] - truth)
        sums[1, : len(truth)] += abs(replay.still(recorded, step) - truth)
        counts[: len(truth)] += 1
    return sums, counts


def traces(replay: Replay, version: Version, split: str) -> list[Trace]:
    """The split's first few episodes, with chunks that follow each other."""
    found = []
    for episode in _episodes(version, split)[:_DRAWN_EPISODES]:
        steps = replay.steps(episode)
        span = int(replay.chunk_steps(episode, 0)[-1]) + 1
        steps = steps[:: max(-(-span // steps.step), -(-len(steps) // _DRAWN_CHUNKS))]
        places = [replay.chunk_steps(episode, step) for step in steps]
        chunks = [(own, chunk[: len(own)]) for own, chunk in zip(places, replay.predict(episode, steps), strict=True)]
        found.append(Trace(episode.number, replay.recorded(episode), chunks))
    return found
