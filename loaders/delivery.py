"""The last steps before the caller: tensors, the device, augmentation and key names."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from loaders.assemble import Batch
from loaders.augment import Augment
from loaders.mixture import Mixture
from roboshard.chunking import Ints, Mask
from roboshard.errors import ConfigError
from roboshard.settings import choice, setting


def _augment(name: str, value: Any) -> Augment | None:
    if not isinstance(value, bool | Augment):
        raise ConfigError(f"{name} must be True or an Augment, not {value!r}.")
    return Augment() if value is True else value or None


def parse_device(name: str, value: Any) -> Any:
    import torch

    try:
        device = torch.device(value)
    except (RuntimeError, TypeError) as error:
        raise ConfigError(f"{name}={value!r} is not a device: {error}") from None
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ConfigError(f"{name}={value!r}, but torch finds no CUDA device.")
    return device


@dataclass(frozen=True)
class OutputOptions:
    framework: str = setting("torch", choice("torch", "numpy"))
    keys: str = setting("roboshard", choice("roboshard", "lerobot"))
    device: Any = setting(None, parse_device)
    augment: Augment | None = setting(None, _augment)

    def __post_init__(self) -> None:
        if self.framework == "numpy" and self.device is not None:
            raise ConfigError("NumPy batches have no device. Leave out device= or framework=.")


class Delivery:
    def __init__(self, mixture: Mixture, options: OutputOptions) -> None:
        self._mixture, self._options = mixture, options

    def __reduce__(self) -> tuple[Any, ...]:
        return Delivery, (self._mixture, self._options)

    def __call__(
        self, batch: Batch, key: int = 0, positions: Ints | None = None, mirrored: Mask | None = None
    ) -> Batch:
        options = self._options
        if options.device is not None:
            batch = self._on_device(batch)
        if options.augment and positions is not None:
            import torch

            from loaders.distort import distort

            for name in {"image", "image_history"} & batch.keys():
                distort(torch.as_tensor(batch[name]), options.augment, key, positions, mirrored)
        return self._lerobot(batch) if options.keys == "lerobot" else batch

    def tensors(self, batch: Batch) -> Batch:
        """The step before `__call__`. It copies nothing, so it can be done ahead."""
        if self._options.framework == "numpy":
            return batch
        from torch import from_numpy

        return {name: from_numpy(value) if type(value) is np.ndarray else value for name, value in batch.items()}

    @cached_property
    def _stream(self) -> Any:
        import torch

        return torch.cuda.Stream(self._options.device)  # type: ignore[no-untyped-call]

    def _on_device(self, batch: Batch) -> Batch:
        import torch

        device = self._options.device
        tensors = {name: value for name, value in batch.items() if isinstance(value, torch.Tensor)}
        if device.type == "cuda":
            # The copies run beside the previous step's kernels; only work that is queued from now on waits for them.
            compute = torch.cuda.current_stream(device)
            with torch.cuda.stream(self._stream):
                tensors = {name: value.pin_memory().to(device, non_blocking=True) for name, value in tensors.items()}
            compute.wait_stream(self._stream)
            for value in tensors.values():
                value.record_stream(compute)
        else:
            tensors = {name: value.to(device) for name, value in tensors.items()}
        return batch | tensors

    def _lerobot(self, batch: Batch) -> Batch:
        """LeRobot's names, with pictures as floats from 0 to 1. A history becomes its time axis, the present last."""
        xp: Any = np
        if self._options.framework == "torch":
            import torch

            xp = torch
        image, state = batch.pop("image"), batch.pop("state")
        is_pad = None
        if self._mixture.history:
            image = xp.concatenate([batch.pop("image_history"), image[:, None]], axis=1)
            state = xp.concatenate([batch.pop("state_history"), state[:, None]], axis=1)
            past_is_pad = batch.pop("history_is_pad")
            is_pad = xp.concatenate([past_is_pad, xp.zeros_like(past_is_pad[:, :1])], axis=1)
        observed = {"observation.state": state}
        for place, slot in enumerate(self._mixture.slots):
            name = slot if slot.startswith("observation.") else f"observation.images.{slot}"
            observed[name] = xp.asarray(image[..., place, :, :, :], dtype=xp.float32) / 255
        if is_pad is not None:
            observed |= {f"{name}_is_pad": is_pad for name in observed}
        renamed = {"action": batch.pop("action_chunk"), "task": batch.pop("instruction")}
        return batch | observed | renamed
