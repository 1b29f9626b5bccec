"""Scores a policy on recorded data, with no simulator, for `roboshard eval --data`.

Each chosen step is given to the policy as the raw observation that a robot would give it, and the predicted chunk is
compared with the actions that were recorded next. The baseline is the error of a policy that stays still. In shapes,
K is the number of actions in a chunk, and A the number of dimensions of an action.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from roboshard.cli.progress import Progress
from roboshard.errors import ConfigError
from roboshard.format.npy import Array
from roboshard.loaders.options import ViewOptions
from roboshard.loaders.views.actions import ActionClassifier
from roboshard.loaders.views.view import open_view
from roboshard.store.playback import Playback, ShardReader
from roboshard.store.version import Version
from roboshard.train.deploy.inference import Controller, Observation
from roboshard.transforms.normalization import Floats

_BATCH_SIZE = 32
_FPS_TOLERANCE = 0.001  # the relative difference up to which two frame rates count as the same
_MAX_PRINTED_STEPS = 16  # rows for the steps of a chunk, in the printed table
_TRACED_EPISODES = 3
_MAX_CHUNKS_PER_TRACE = 40


@dataclass(frozen=True)
class ActionErrors:
    """Mean absolute errors, in the recorded units."""

    policy: float
    still: float  # the error of the baseline that stays still


@dataclass(frozen=True)
class OfflineScore:
    """The result of `score`. The field names are the keys that `roboshard eval --json` prints.

    Attributes:
        ref: The data, as STORE@ID.
        split: "val", "train" or "all".
        samples: The number of steps at which a chunk was predicted.
        mean: The errors over all dimensions and all steps of the chunk.
        by_dimension: The name and the errors of each dimension of the action.
        by_step: The errors at each step of the chunk.
    """

    ref: str
    split: str
    samples: int
    mean: ActionErrors
    by_dimension: list[tuple[str, ActionErrors]]
    by_step: list[ActionErrors]

    def __str__(self) -> str:
        step_rows = [(f"step {step}", errors) for step, errors in enumerate(self.by_step)]
        spacing = math.ceil(len(step_rows) / _MAX_PRINTED_STEPS)
        rows = [("all", self.mean), *self.by_dimension, *step_rows[::spacing]]
        width = max(len(name) for name, _ in rows)
        lines = [
            f"Mean absolute errors in the recorded units, on {self.samples:,} {self.split} samples of {self.ref}",
            f"{'':<{width}}{'policy':>12}{'staying still':>15}",
        ]
        for name, errors in rows:
            lines.append(f"{name:<{width}}{errors.policy:>12.4g}{errors.still:>15.4g}")
        return "\n".join(lines)


class PredictedChunk(NamedTuple):
    """A prediction, cut off at the episode's end."""

    steps: Array  # the step of the episode that each action is for
    actions: Floats  # (len(steps), A)


@dataclass(frozen=True)
class EpisodeTrace:
    """One episode's recorded actions and some chunks that were predicted in it, for `plots.py` to draw."""

    episode: int  # its number
    recorded: Floats  # (steps, A)
    chunks: list[PredictedChunk]


class Replay:
    """Feeds a version's recorded steps to a policy, as a robot would.

    Args:
        controller: The result of `load_policy`.
        version: The recorded data.
        stride: The number of recorded steps between two of the policy's actions, as in its training.
        action_kind: The run's `--action-kind`, "position" or "velocity". With None, the kind of each dimension is
            inferred from its name and its values.

    Attributes:
        action_names: The name of each dimension that the policy predicts, in the recorded order.

    Raises:
        ConfigError: If the version has other dimensions or another frame rate than the policy was trained on.
    """

    def __init__(self, controller: Controller, version: Version, stride: int, action_kind: str | None) -> None:
        self._controller = controller
        self._preprocessor = controller.preprocessor
        self._spec = controller.model.spec
        self._version = version
        self._stride = stride
        self._check_dimensions()
        self._check_fps()

        # The recorded dimensions that the policy predicts. Training may have dropped some.
        action_order = self._preprocessor.action_order
        self._action_indices = sorted(action_order) if action_order else list(range(self._preprocessor.action.width))
        self.action_names = [version.manifest.action.names[index] for index in self._action_indices]
        # The clip layer holds the version's precomputed video latents and instruction embeddings.
        needs_layer = self._spec.observe == "latents" or self._spec.text_encoder == "stored"
        self._layer = version.layer("clip") if needs_layer else None
        self._is_motion = np.isin(self._action_indices, self._motion_dimensions(action_kind))

    def _check_dimensions(self) -> None:
        for track in ("state", "action"):
            trained_names = getattr(self._preprocessor, track).names
            recorded_names = getattr(self._version.manifest, track).names
            indices = getattr(self._preprocessor, f"{track}_order") or range(len(trained_names))
            names_in_trained_order = [recorded_names[index] for index in indices if index < len(recorded_names)]
            if names_in_trained_order != trained_names:
                raise ConfigError(
                    f"The policy's {track} is {trained_names}, and that of {self._version} is {recorded_names}."
                )

    def _check_fps(self) -> None:
        recorded_fps = self._version.manifest.fps
        if not recorded_fps or not self._preprocessor.fps:
            return
        trained_fps = self._preprocessor.fps * self._stride  # The preprocessor has the rate after the stride.
        if abs(recorded_fps / trained_fps - 1) > _FPS_TOLERANCE:
            raise ConfigError(
                f"The policy was trained on {trained_fps:g} fps, and {self._version} has {recorded_fps:g}."
            )

    def _motion_dimensions(self, action_kind: str | None) -> list[int]:
        """The dimensions of the action that are displacements or velocities, and not target positions."""
        view_options = ViewOptions(split="all", layer="clip" if self._layer else None)
        actions = ActionClassifier(open_view(self._version, str(self._version), view_options))
        if not action_kind:
            return actions.changes()
        if action_kind == "velocity":
            return [index for index in self._action_indices if not actions.is_gripper(index)]
        return []

    def recorded_actions(self, episode: Playback) -> Floats:
        """The episode's actions (steps, A) as the robot recorded them."""
        actions = episode.track("action")[:, self._action_indices]
        if self._preprocessor.gripper:  # A preset stored the gripper rescaled to run from 0 to 1, which is undone here.
            index, recorded_for_0, recorded_for_1 = self._preprocessor.gripper
            actions[:, index] = recorded_for_0 + (recorded_for_1 - recorded_for_0) * actions[:, index]
        return actions

    def still_action(self, recorded_actions: Floats, step: int) -> Floats:
        """The action (A,) that moves nothing: 0 for a displacement or a velocity, and else the previous action."""
        previous_action = recorded_actions[max(step - self._stride, 0)]
        return np.where(self._is_motion, 0, previous_action)

    def observable_steps(self, episode: Playback) -> range:
        """The steps that the policy can be given. A clip layer may have latents only for every n-th step."""
        if self._layer and self._layer.stride:
            return range(0, episode.length, self._layer.stride)
        return range(episode.length)

    def chunk_steps(self, episode: Playback, step: int) -> Array:
        """The steps that the actions of a chunk predicted at `step` are for, up to the episode's end."""
        return np.arange(step, episode.length, self._stride)[: self._spec.chunk]

    def predict(self, episode: Playback, steps: Sequence[int]) -> Iterator[Floats]:
        """Yield the policy's chunk (K, A) at each of these steps."""
        for start in range(0, len(steps), _BATCH_SIZE):
            observations = [self._observation(episode, step) for step in steps[start : start + _BATCH_SIZE]]
            yield from self._controller.chunks(observations)

    def _observation(self, episode: Playback, step: int) -> Observation:
        row = episode.start + step  # the step's index in the whole version
        observation = self._sensor_values(episode, step)
        observation["instruction"] = self._version.instructions_at(np.array([row]))[0]
        observation["history"] = self._history(episode, step)
        if self._layer and self._layer.text:
            observation["prompt_emb"] = self._version.prompt_embedding(self._layer.text, row)
        if self._spec.observe == "latents":
            observation["latent"] = self._first_latent_frame(episode, step)
        return observation

    def _sensor_values(self, episode: Playback, step: int) -> dict[str, Any]:
        """A step's images, state and extra tracks. A camera whose video is missing gives a black image."""
        fields = self._version.manifest.fields if self._spec.cameras else ()
        (arrays,) = episode.fields([step], range(len(fields)))
        images = {}
        for field, array in zip(fields, arrays, strict=True):
            images[field.camera.name] = np.zeros(field.shape, field.dtype) if array is None else array
        tracks = {name: episode.track(name)[step] for name in self._preprocessor.track_widths}
        return {"images": images, "state": episode.track("state")[step], **tracks}

    def _history(self, episode: Playback, step: int) -> list[Observation]:
        """The earlier steps that the policy looks back on, oldest first, each with its recorded action."""
        latest_first = range(step - self._stride, -1, -self._stride)[: self._controller.history_steps]
        if not latest_first:
            return []
        actions = self.recorded_actions(episode)
        return [
            self._sensor_values(episode, earlier) | {"action": actions[earlier]} for earlier in reversed(latest_first)
        ]

    def _first_latent_frame(self, episode: Playback, step: int) -> Array:
        """The first frame (cameras, C, h, w) of the clip that begins at this step. A missing camera has zeros."""
        layer = self._layer
        trained_shape = self._spec.latent_shape
        assert layer
        assert trained_shape
        cameras, channels, frames, height, width = trained_shape
        stored_shape = (len(layer.cameras), *layer.latent_shape(frames))
        if stored_shape != trained_shape:
            raise ConfigError(f"The policy observes latents of {trained_shape}, and the layer has {stored_shape}.")

        index_entry = episode.record(layer, step)
        stored_cameras = np.flatnonzero(index_entry["length"][:cameras]).tolist()
        latent = np.zeros((cameras, channels, height, width), np.float32)
        with ShardReader(self._version, layer.shards) as reader:
            for camera in stored_cameras:
                latent[camera] = reader.latent(layer, index_entry, camera)[:, 0]
        return latent


def score(replay: Replay, version: Version, split: str, samples: int) -> OfflineScore:
    """Measure the policy's errors, and those of staying still.

    Args:
        replay: The policy and the data.
        version: The version that `replay` was made with.
        split: "val", "train" or "all".
        samples: The most steps to predict at. They are evenly spaced over the whole split.

    Raises:
        ConfigError: If the split has no episode.
    """
    episodes = _episodes(version, split)
    chosen_steps = _evenly_spaced_steps(replay, episodes, samples)
    sample_count = sum(len(steps) for steps in chosen_steps)
    sums_by_episode = []
    counts_by_episode = []
    with Progress("predicting", sample_count, "samples") as progress:
        for episode, steps in zip(episodes, chosen_steps, strict=True):
            if steps:
                episode_sums, episode_counts = _sum_errors(replay, episode, steps)
                sums_by_episode.append(episode_sums)
                counts_by_episode.append(episode_counts)
                progress.advance(len(steps))

    counts = np.sum(counts_by_episode, axis=0)
    is_reached = counts > 0  # If every episode is shorter than a chunk, its last steps have nothing to compare with.
    counts = counts[is_reached]
    sums = np.sum(sums_by_episode, axis=0)[:, is_reached]
    by_dimension = sums.sum(axis=1) / counts.sum()  # (2, A)
    by_step = sums.mean(axis=2) / counts  # (2, K)
    dimension_errors = [ActionErrors(*pair) for pair in by_dimension.T.tolist()]
    return OfflineScore(
        ref=str(version),
        split=split,
        samples=sample_count,
        mean=ActionErrors(*by_dimension.mean(axis=1).tolist()),
        by_dimension=list(zip(replay.action_names, dimension_errors, strict=True)),
        by_step=[ActionErrors(*pair) for pair in by_step.T.tolist()],
    )


def traces(replay: Replay, version: Version, split: str) -> list[EpisodeTrace]:
    """Predict chunks along the split's first few episodes, far enough apart not to overlap in a plot."""
    episode_traces = []
    for episode in _episodes(version, split)[:_TRACED_EPISODES]:
        observable = replay.observable_steps(episode)
        chunk_span = int(replay.chunk_steps(episode, 0)[-1]) + 1  # in recorded steps
        spacing = max(math.ceil(chunk_span / observable.step), math.ceil(len(observable) / _MAX_CHUNKS_PER_TRACE))
        starts = observable[::spacing]
        chunks = []
        for start, actions in zip(starts, replay.predict(episode, starts), strict=True):
            steps = replay.chunk_steps(episode, start)
            chunks.append(PredictedChunk(steps, actions[: len(steps)]))
        episode_traces.append(EpisodeTrace(episode.number, replay.recorded_actions(episode), chunks))
    return episode_traces


def _episodes(version: Version, split: str) -> list[Playback]:
    numbers = version.numbers(split)
    if not len(numbers):
        raise ConfigError(f"{version} has no {split} episode. Pass --split all, or other --data.")
    return [Playback.of(version, number) for number in numbers.tolist()]


def _evenly_spaced_steps(replay: Replay, episodes: list[Playback], samples: int) -> list[list[int]]:
    """Choose up to `samples` steps, evenly spaced over the episodes laid end to end. Returns each episode's steps."""
    observable = [replay.observable_steps(episode) for episode in episodes]
    offsets = np.cumsum([0, *map(len, observable)])  # where each episode begins, and then the total
    total = offsets[-1]
    positions = np.unique(np.linspace(0, total - 1, min(samples, total)).round().astype(int))
    chosen: list[list[int]] = [[] for _ in episodes]
    for position in positions.tolist():
        index = int(offsets.searchsorted(position, side="right")) - 1
        chosen[index].append(observable[index][position - offsets[index]])
    return chosen


def _sum_errors(replay: Replay, episode: Playback, steps: list[int]) -> tuple[Array, Array]:
    """Sum the absolute errors of the chunks that are predicted at `steps`.

    Returns:
        The sums (2, K, A), of the policy and then of staying still, and the number (K,) of chunks in them. That number
        falls along the chunk, since actions past the episode's end are left out.
    """
    recorded = replay.recorded_actions(episode)
    chunks = list(replay.predict(episode, steps))
    sums = np.zeros((2, *chunks[0].shape))
    counts = np.zeros(len(chunks[0]), int)
    for step, chunk in zip(steps, chunks, strict=True):
        target = recorded[replay.chunk_steps(episode, step)]
        length = len(target)
        sums[0, :length] += abs(chunk[:length] - target)
        sums[1, :length] += abs(replay.still_action(recorded, step) - target)
        counts[:length] += 1
    return sums, counts
