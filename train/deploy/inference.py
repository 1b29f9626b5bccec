"""Runs a trained policy on a robot: `load_policy` reads a checkpoint, and returns a `Controller` to call at each step.

The model itself takes normalized batches, and predicts a chunk of K normalized actions. The controller takes raw
observations, and returns actions of A dimensions in the units that the robot recorded.
"""

import copy
import math
import os
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from roboshard.config import settings
from roboshard.errors import ConfigError
from roboshard.loaders import Preprocessor
from roboshard.loaders.batching.delivery import parse_device
from roboshard.loaders.batching.latents import stack_padded
from roboshard.loaders.sampling.permutation import derive_key
from roboshard.train.policies.base import Batch, Policy
from roboshard.train.runs.checkpoints import Checkpoint
from roboshard.train.runs.folder import find_checkpoint
from roboshard.transforms.normalization import Floats

Observation = Mapping[str, Any]  # `Controller` lists the keys.


def load_policy(
    run: str | os.PathLike[str],
    *,
    dataset: int | str | None = None,
    device: str | torch.device | None = None,
    ensemble: float | None = None,
    action_steps: int | None = None,
) -> "Controller":
    """Load a trained policy, ready to drive a robot. If the run used `--ema`, it has the averaged weights.

    `ensemble` and `action_steps` are two ways to turn chunks into single actions. With neither, ACT uses
    `ensemble=0.01`, flow plays the first quarter of each chunk, and a policy that PPO fine-tuned plays one action.

    Args:
        run: A run's folder, for its latest checkpoint; RUN@STEP or RUN@best; or a checkpoint's own folder.
        dataset: After training on a mixture, the name or the index of the dataset whose robot this is. That decides
            the cameras and the normalization.
        device: Where the model runs. By default it is CUDA if there is a GPU, and otherwise the CPU.
        ensemble: Predict at every step, and average what all chunks so far predict for that step (temporal
            ensembling). The i-th oldest of those chunks has the weight exp(-ensemble * i).
        action_steps: Play this many actions of each chunk before predicting the next one.

    Returns:
        A controller. Call its `reset` at the start of each episode, and call it with each observation for an action.

    Raises:
        ConfigError: If there is no such checkpoint, a mixture's `dataset` is missing, or an option is invalid.
        DamagedError: If a file of the checkpoint is missing or does not match its hash.
    """
    if ensemble is not None and action_steps is not None:
        raise ConfigError("Give ensemble or action_steps, not both: an ensemble predicts at every step.")
    checkpoint = Checkpoint(find_checkpoint(run))
    chunk_length = checkpoint.spec.chunk
    preprocessor = checkpoint.preprocessor(dataset)
    model = checkpoint.policy()

    if ensemble is not None:
        ensemble = settings.real(-100, 100)("ensemble", ensemble)
    elif action_steps is None:
        action_steps = checkpoint.record.action_steps  # PPO sets it, since it trains only a chunk's first action.
        if action_steps is None:
            ensemble = model.ensemble
    if action_steps is None:
        action_steps = math.ceil(chunk_length / 4)
    action_steps = settings.integer(1, chunk_length)("action_steps", action_steps)

    if not device:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    return Controller(model, preprocessor, ensemble, action_steps, parse_device("device", device))


class Controller:
    """A trained policy together with its preprocessing. `load_policy` makes one.

    An observation is a dict with those of these keys that the policy was trained on:

    - `images`: RGB uint8 arrays (H, W, 3) of any size, by camera name.
    - `state`: the robot's state, in the recorded units.
    - `instruction`: the task, as text.
    - `prompt_emb`: the instruction's embedding (tokens, D), for a policy with `--text-encoder stored`.
    - `latent`: the images' video latents (cameras, C, h, w), for a policy with `--observe latents`.
    - `history`: the episode's earlier observations, oldest first, for a policy with `--history` or `--windows`.
      Calling the controller keeps this list itself, so only `chunk` needs it.

    Args:
        model: The trained policy.
        preprocessor: The resizing and normalization of the dataset that it was trained on.
        ensemble: The decay of temporal ensembling, or None to play chunks.
        action_steps: Without `ensemble`, how many actions of each chunk are played.
        device: Where the model runs.

    Attributes:
        model: The policy, on the device and in evaluation mode.
        preprocessor: As passed in.
    """

    def __init__(
        self, model: Policy, preprocessor: Preprocessor, ensemble: float | None, action_steps: int, device: torch.device
    ) -> None:
        self.model = model.to(device).eval()
        self.preprocessor = preprocessor
        self._ensemble = ensemble
        self._action_steps = action_steps
        self._device = device
        self.reset()

    def reset(self, seed: int = 0) -> None:
        """Start a new episode, by forgetting all earlier observations and predictions.

        Args:
            seed: Fixes the noise of the predictions that follow, in a policy that uses any.
        """
        # These are new objects and not cleared ones, so that a shallow copy that is reset has a state of its own.
        self._seed = seed
        self._prediction_count = 0
        self._recent_chunks: deque[Floats] = deque(maxlen=self.model.spec.chunk)  # for ensembling; the oldest first
        self._queued_actions: deque[Floats] = deque()
        self._history: deque[Observation] = deque(maxlen=self.history_steps)

    @property
    def history_steps(self) -> int:
        """How many steps back the policy looks, through `--history` or `--windows`. It is 0 for most policies."""
        steps = self.preprocessor.history
        for offsets in self.preprocessor.windows.values():
            steps = max(steps, -min(offsets))
        return steps

    def __call__(self, observation: Observation) -> Floats:
        """Choose the action for the current step. Call it once at every step of an episode.

        Args:
            observation: What the robot senses now.

        Returns:
            The action, float32 (A,), in the recorded units.

        Raises:
            ConfigError: If the observation lacks something that the policy needs, or has the wrong shape.
        """
        if not self.history_steps:
            return self._next_action(observation)
        action = self._next_action({"history": list(self._history), **observation})
        # The copy is deep because the caller may reuse its arrays for the next observation.
        self._history.append(copy.deepcopy({**observation, "action": action, "history": None}))
        return action

    def chunk(self, observation: Observation) -> Floats:
        """Predict a whole chunk, with no ensembling, and without remembering the observation.

        Args:
            observation: What the robot senses now, with `history` if the policy looks back.

        Returns:
            The actions for this step and the next ones, float32 (K, A), in the recorded units.

        Raises:
            ConfigError: If the observation lacks something that the policy needs, or has the wrong shape.
        """
        return self.chunks([observation])[0]

    @torch.inference_mode()
    def chunks(self, observations: Sequence[Observation]) -> list[Floats]:
        """Do what `chunk` does for each of several observations, in one batch."""
        batch = self.model.prepare(self._collate(observations))
        normalized_chunks = self.model.predict(batch).float().cpu().numpy()
        return [
            self.preprocessor.denormalize_action(normalized, observation.get("state", ()))
            for normalized, observation in zip(normalized_chunks, observations, strict=False)
        ]

    def sample(self, observation: Observation) -> dict[str, Any]:
        """Check and preprocess an observation into one sample, in NumPy, like those that the policy was trained on."""
        self._check_keys(observation)
        history = observation.get("history")
        if history:
            history = [(step.get("images", {}), step.get("state", ()), self._tracks(step)) for step in history]
        current_tracks = self._tracks(observation)
        for name in ("action", "reward"):  # The current step's action and reward do not exist yet on a robot.
            current_tracks.pop(name, None)
        sample = self.preprocessor(observation.get("images", {}), observation.get("state", ()), history, current_tracks)
        if not np.isfinite(sample["raw_state"]).all():
            raise ConfigError(f"The state is not finite: {observation['state']}.")

        spec = self.model.spec
        if spec.text_encoder == "stored":
            sample |= _prompt_inputs(observation["prompt_emb"], spec.prompt_dim)
        if spec.observe == "latents" and spec.latent_shape:
            sample |= _latent_inputs(observation["latent"], spec.latent_shape)
        return sample | {"instruction": str(observation.get("instruction", ""))}

    def _next_action(self, observation: Observation) -> Floats:
        if self._ensemble is not None:
            return self._ensembled_action(observation, self._ensemble)
        if not self._queued_actions:
            self._queued_actions.extend(self.chunk(observation)[: self._action_steps])
        return self._queued_actions.popleft()

    def _ensembled_action(self, observation: Observation, decay: float) -> Floats:
        """Predict a new chunk, and average what it and the recent chunks predict for the current step."""
        # The average is taken in the recorded units, since each chunk of relative actions starts from another state.
        self._recent_chunks.append(self.chunk(observation))
        count = len(self._recent_chunks)
        ages = reversed(range(count))  # A chunk that is n steps old has the current step at index n.
        predictions = [chunk[age] for chunk, age in zip(self._recent_chunks, ages, strict=True)]
        log_weights = -decay * np.arange(count)
        weights = np.exp(log_weights - log_weights.max())  # Without the shift, a negative decay could overflow.
        return np.asarray(np.average(predictions, axis=0, weights=weights), np.float32)

    def _collate(self, observations: Sequence[Observation]) -> Batch:
        """Make a batch on the device. Each sample's noise seed follows from the number of predictions since `reset`."""
        samples = []
        for observation in observations:
            sample = self.sample(observation)
            self._prediction_count += 1
            sample["seed"] = derive_key(self._seed, self._prediction_count) >> 1  # 63 bits, to fit into an int64
            samples.append(sample)

        batch: Batch = {"instruction": [sample.pop("instruction") for sample in samples]}
        for key in samples[0]:
            stacked = stack_padded(key, [np.asarray(sample[key]) for sample in samples])
            batch[key] = torch.from_numpy(stacked).to(self._device)
        return batch

    def _check_keys(self, observation: object) -> None:
        spec = self.model.spec
        is_required = {
            "images": spec.cameras > 0,
            "state": self.preprocessor.state.width > 0,
            "instruction": spec.text_encoder not in ("none", "stored"),
            "prompt_emb": spec.text_encoder == "stored",
            "latent": spec.observe == "latents",
        }
        required = [key for key in is_required if is_required[key]]
        if isinstance(observation, Mapping) and all(key in observation for key in required):
            return
        given = list(observation) if isinstance(observation, Mapping) else type(observation).__name__
        raise ConfigError(f"This policy's observations are dictionaries with {required}, and it was given {given}.")

    def _tracks(self, observation: Observation) -> dict[str, Any]:
        """The observation's values for the other series that a window can cover: the action, the reward and extras."""
        names = ("action", *self.preprocessor.track_widths)
        return {name: observation[name] for name in names if name in observation}


def _prompt_inputs(prompt_emb: Any, width: int) -> dict[str, Any]:
    """A sample's keys for an instruction's embedding (tokens, width)."""
    embedding = np.asarray(prompt_emb, np.float32)
    if embedding.shape[1:] != (width,):
        raise ConfigError(f"prompt_emb must be (tokens, {width}), not {embedding.shape}.")
    return {"prompt_emb": embedding, "prompt_mask": np.ones(len(embedding), bool)}


def _latent_inputs(latent: Any, trained_shape: tuple[int, int, int, int, int]) -> dict[str, Any]:
    """A sample's keys for one frame of latents (cameras, C, h, w). A camera with only zeros counts as missing."""
    frame = np.asarray(latent, np.float32)
    cameras, channels, _, height, width = trained_shape
    frame_shape = (cameras, channels, height, width)
    if frame.shape != frame_shape:
        raise ConfigError(f"latent must be {frame_shape}, not {frame.shape}.")
    return {"latent": frame[:, :, None], "latent_mask": frame.any(axis=(1, 2, 3))}
