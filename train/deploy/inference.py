"""A trained policy on a robot: raw observations in, raw actions out."""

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

Observation = Mapping[str, Any]


class Controller:
    """Call it with each observation of an episode for that step's action, and `reset` it between episodes.

    An observation has `images` (RGB uint8 (H, W, 3) of any size, by camera name), `state` and `instruction`.
    If the policy saw earlier steps, a call remembers them, and `chunk` takes them as `history`, the oldest first.
    """

    def __init__(
        self, model: Policy, preprocessor: Preprocessor, ensemble: float | None, action_steps: int, device: torch.device
    ) -> None:
        self.model, self.preprocessor = model.to(device).eval(), preprocessor
        self._ensemble, self._action_steps, self._device = ensemble, action_steps, device
        self.reset()

    def reset(self, seed: int = 0) -> None:
        """Forget the plans in hand. `seed` fixes the noise of the predictions that follow."""
        self._seed, self._predictions = seed, 0
        self._chunks: deque[Floats] = deque(maxlen=self.model.spec.chunk)  # the latest last
        self._queued: deque[Floats] = deque()
        self._history: deque[Observation] = deque(maxlen=self.reach)

    @property
    def reach(self) -> int:
        """How many earlier steps the policy also sees."""
        offsets = [offset for window in self.preprocessor.windows.values() for offset in window]
        return max(self.preprocessor.history, -min(offsets, default=0))

    def __call__(self, observation: Observation) -> Floats:
        if not self.reach:
            return self._act(observation)
        action = self._act({"history": list(self._history), **observation})
        self._history.append(copy.deepcopy({**observation, "action": action, "history": None}))
        return action

    def _act(self, observation: Observation) -> Floats:
        if self._ensemble is None:
            if not self._queued:
                self._queued.extend(self.chunk(observation)[: self._action_steps])
            return self._queued.popleft()
        # In raw units, since each chunk of relative actions is counted from another state.
        self._chunks.append(self.chunk(observation))
        count = len(self._chunks)
        guesses = [chunk[count - 1 - place] for place, chunk in enumerate(self._chunks)]
        exponents = -self._ensemble * np.arange(count)
        return np.asarray(np.average(guesses, 0, np.exp(exponents - exponents.max())), np.float32)

    def chunk(self, observation: Observation) -> Floats:
        """The raw actions (K, A) for this step and the next ones."""
        return self.chunks([observation])[0]

    @torch.inference_mode()
    def chunks(self, observations: Sequence[Observation]) -> list[Floats]:
        """The same for several observations at once."""
        predicted = self.model.predict(self.model.prepare(self._batch(observations))).float().cpu().numpy()
        states = (observation.get("state", ()) for observation in observations)
        return list(map(self.preprocessor.denormalize_action, predicted, states))

    def _batch(self, observations: Sequence[Observation]) -> Batch:
        samples = []
        for observation in observations:
            samples.append(self.sample(observation) | {"seed": derive_key(self._seed, self._predictions + 1) >> 1})
            self._predictions += 1
        columns = {key: [sample[key] for sample in samples] for key in samples[0]}
        texts = {"instruction": columns.pop("instruction")}
        arrays = {key: stack_padded(key, list(map(np.asarray, values))) for key, values in columns.items()}
        return texts | {key: torch.from_numpy(array).to(self._device) for key, array in arrays.items()}

    def _tracks(self, step: Observation) -> dict[str, Any]:
        return {name: step[name] for name in ("action", *self.preprocessor.track_widths) if name in step}

    def sample(self, observation: Observation) -> dict[str, Any]:
        """An observation as the policy was trained on it, in NumPy."""
        spec = self.model.spec
        needs = {
            "images": spec.cameras,
            "state": self.preprocessor.state.width,
            "instruction": spec.text_encoder not in ("none", "stored"),
            "prompt_emb": spec.text_encoder == "stored",
            "latent": spec.observe == "latents",
        }
        needed = [key for key, wanted in needs.items() if wanted]
        if not isinstance(observation, Mapping) or any(key not in observation for key in needed):
            found = list(observation) if isinstance(observation, Mapping) else type(observation).__name__
            raise ConfigError(f"This policy's observations are dictionaries with {needed}, and it was given {found}.")
        history = observation.get("history")
        earlier = history and [(step.get("images", {}), step.get("state", ()), self._tracks(step)) for step in history]
        present = {
            name: values for name, values in self._tracks(observation).items() if name not in ("action", "reward")
        }
        sample = self.preprocessor(observation.get("images", {}), observation.get("state", ()), earlier, present)
        if not np.isfinite(sample["raw_state"]).all():
            raise ConfigError(f"The state is not finite: {observation['state']}.")
        if needs["prompt_emb"]:
            embedding = np.asarray(observation["prompt_emb"], np.float32)
            if embedding.shape[1:] != (spec.prompt_dim,):
                raise ConfigError(f"prompt_emb must be (tokens, {spec.prompt_dim}), not {embedding.shape}.")
            sample |= {"prompt_emb": embedding, "prompt_mask": np.ones(len(embedding), bool)}
        if needs["latent"] and spec.latent_shape:
            latent, (cameras, channels, _, *sides) = np.asarray(observation["latent"], np.float32), spec.latent_shape
            if latent.shape != (cameras, channels, *sides):
                raise ConfigError(f"latent must be {(cameras, channels, *sides)}, not {latent.shape}.")
            sample |= {"latent": latent[:, :, None], "latent_mask": latent.any((1, 2, 3))}
        return sample | {"instruction": str(observation.get("instruction", ""))}


def load_policy(
    run: str | os.PathLike[str],
    *,
    dataset: int | str | None = None,
    device: str | torch.device | None = None,
    ensemble: float | None = None,
    action_steps: int | None = None,
) -> Controller:
    """The policy of RUN, RUN@STEP or a checkpoint's folder. After a mixture, `dataset` says whose robot it drives.

    With `ensemble`, ACT's default, every step predicts, and the guesses for it are averaged: the i-th oldest weighs
    exp(-ensemble * i). With `action_steps`, that many actions of a chunk are played before the next prediction.
    """
    if ensemble is not None and action_steps is not None:
        raise ConfigError("Give ensemble or action_steps, not both: an ensemble predicts at every step.")
    checkpoint = Checkpoint(find_checkpoint(run))
    chunk, preprocessor, model = checkpoint.spec.chunk, checkpoint.preprocessor(dataset), checkpoint.policy()
    if ensemble is None and action_steps is None:
        action_steps = checkpoint.record.action_steps  # fine-tuning trains a chunk's first action alone
    if ensemble is not None:
        ensemble = settings.real(-100, 100)("ensemble", ensemble)
    elif action_steps is None:
        ensemble = model.ensemble
    steps = math.ceil(chunk / 4) if action_steps is None else settings.integer(1, chunk)("action_steps", action_steps)
    place = parse_device("device", device or ("cuda" if torch.cuda.is_available() else "cpu"))
    return Controller(model, preprocessor, ensemble, steps, place)
