"""The last steps of a batch, in the training process: making tensors, copying them to a device, and finishing there.

It also holds `OutputOptions`, which decides whether pictures are augmented and converted here or in the workers.
"""

import sys
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np

from roboshard.config.settings import choice, setting
from roboshard.errors import ConfigError
from roboshard.loaders.augment import Augment
from roboshard.loaders.batching.assemble import Processing
from roboshard.loaders.batching.augment_params import draw_augment_params
from roboshard.loaders.batching.collate import Batch
from roboshard.loaders.batching.layout import PictureForm
from roboshard.loaders.batching.transform import pickle_transform
from roboshard.loaders.lerobot_keys import with_lerobot_keys
from roboshard.transforms.chunking import Ints

if TYPE_CHECKING:
    from roboshard.loaders.batching.device import CudaCopier

_PICTURE_KEYS = ("image", "image_history", "image_window")


def _parse_augment(name: str, value: Any) -> Augment | None:
    if isinstance(value, Augment):
        return value
    if isinstance(value, bool):
        return Augment() if value else None
    raise ConfigError(f"{name} must be True or an Augment, not {value!r}.")


def _parse_transform(name: str, value: Any) -> bytes:
    if not callable(value):
        raise ConfigError(f"{name} must be a function from a sample to a dict, not {value!r}.")
    return pickle_transform(value)


def _require_torch() -> None:
    if "torch" not in sys.modules and find_spec("torch") is None:
        problem = "Batches of tensors need PyTorch, which roboshard's base install leaves out"
        raise ConfigError(f"{problem}. Run `pip install torch`, or for arrays give the loader framework='numpy'.")


def parse_device(name: str, value: Any) -> Any:
    """Check an option that names a torch device.

    Args:
        name: The option's name, for error messages.
        value: Anything that `torch.device` takes, such as "cuda:1".

    Returns:
        The `torch.device`.

    Raises:
        ConfigError: torch is not installed, the value is not a device, or it asks for CUDA and there is none.
    """
    _require_torch()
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
    """The loader's options for the form in which batches are handed over.

    Attributes:
        framework: "torch" for tensors, or "numpy" for arrays.
        keys: "roboshard", or "lerobot" for LeRobot's key names and float pictures.
        device: The `torch.device` that batches go to, or None to leave them on the CPU.
        augment: The augmentation, if any.
        transform: The user's function of a sample, pickled.
    """

    framework: str = setting("torch", choice("torch", "numpy"))
    keys: str = setting("roboshard", choice("roboshard", "lerobot"))
    device: Any = setting(None, parse_device)
    augment: Augment | None = setting(None, _parse_augment)
    transform: bytes | None = setting(None, _parse_transform)

    def __post_init__(self) -> None:
        if self.framework == "torch":
            _require_torch()
        if self.framework == "numpy" and self.device is not None:
            raise ConfigError("NumPy batches have no device. Leave out device= or framework=.")

    @property
    def finishes_on_device(self) -> bool:
        """Whether pictures go to an accelerator as uint8, to be augmented and converted there.

        They do not if there is a transform, since that runs in the workers and must see the finished pictures.
        """
        return self.device is not None and self.device.type != "cpu" and not self.transform

    @property
    def processing(self) -> Processing:
        """The part of the work that is left to the workers."""
        if self.finishes_on_device:
            # The workers still mirror the state, the action and the instruction.
            return Processing(self.augment, augments_pictures=False)
        form: PictureForm = "lerobot" if self.keys == "lerobot" else "uint8"
        return Processing(self.augment, form=form, pickled_transform=self.transform)


class Delivery:
    """Converts the workers' NumPy batches into what the caller asked for.

    Args:
        cameras: The names along a batch's camera axis.
        options: The form that is asked for.
        depth_keys: The batch keys that hold depth maps.
    """

    def __init__(self, cameras: tuple[str, ...], options: OutputOptions, depth_keys: tuple[str, ...] = ()) -> None:
        self._cameras = cameras
        self._depth_keys = depth_keys
        self._options = options

    def __reduce__(self) -> tuple[Any, ...]:
        # This leaves out the cached copier, whose CUDA stream cannot be pickled.
        return Delivery, (self._cameras, self._options, self._depth_keys)

    @cached_property
    def cuda_copier(self) -> "CudaCopier | None":
        """What copies batches to the GPU, or None if they do not go to a CUDA device."""
        device = self._options.device
        if device is None or device.type != "cuda":
            return None
        from roboshard.loaders.batching.device import CudaCopier  # it imports torch, which NumPy batches do not need

        return CudaCopier(device)

    def deliver(self, batch: Batch, augment_key: int = 0, positions: Ints | None = None) -> Batch:
        """Convert one batch.

        Args:
            batch: NumPy arrays and lists. The dict is changed in place.
            augment_key: Seeds the augmentation on a device.
            positions: (B,), each row's position in the epoch, which also seeds it. Only `ShardDataset`, which
                never augments, leaves them out.

        Returns:
            The batch as the caller gets it.
        """
        options = self._options
        if options.framework == "numpy":
            return batch
        import torch

        tensors = {key: torch.from_numpy(value) for key, value in batch.items() if type(value) is np.ndarray}
        if self.cuda_copier:
            tensors = self.cuda_copier.copy(tensors)
        elif options.device is not None:
            tensors = {key: value.to(options.device) for key, value in tensors.items()}
        batch |= tensors
        if not options.finishes_on_device:
            return batch

        if options.augment and positions is not None:
            self._augment_on_device(batch, options.augment, augment_key, positions)
        if options.keys == "lerobot":
            return with_lerobot_keys(batch, self._cameras, torch)
        return batch

    def _augment_on_device(self, batch: Batch, augment: Augment, augment_key: int, positions: Ints) -> None:
        from roboshard.loaders.batching.device_augment import augment_depth_on_device, augment_on_device

        params = draw_augment_params(augment, augment_key, positions, len(self._cameras), bool(self._depth_keys))
        for key in _PICTURE_KEYS:
            if key in batch:
                augment_on_device(batch[key], params)
        for key in self._depth_keys:
            augment_depth_on_device(batch[key], params)
