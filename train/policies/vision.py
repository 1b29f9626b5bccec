"""The picture encoder: ResNet-18, or a part of it that is small enough for a CPU."""

import os
from itertools import pairwise

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models import resnet18
from torchvision.models.resnet import BasicBlock, conv1x1
from torchvision.ops import FrozenBatchNorm2d

from roboshard.errors import ConfigError, summary

IMAGENET = "timm/resnet18.a1_in1k"
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
STAGES = ("layer1", "layer2", "layer3", "layer4")
_TINY = (16, 32, 64, 128)


def affine(norm: FrozenBatchNorm2d) -> tuple[Tensor, Tensor]:
    """The scale and shift that a frozen norm comes to."""
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return scale, norm.bias - norm.running_mean * scale


def _convolve(features: Tensor, conv: nn.Conv2d, norm: FrozenBatchNorm2d) -> Tensor:
    """The norm goes into the weights, which saves two passes over the far larger features, and two more backward."""
    scale, shift = affine(norm)
    return functional.conv2d(features, conv.weight * scale[:, None, None, None], shift, conv.stride, conv.padding)


def calm(film: nn.Linear, size: str) -> None:
    """A pretrained backbone must start undisturbed. A new one learns sooner if instructions matter from the start."""
    if size == "base":
        nn.init.zeros_(film.weight)
        nn.init.zeros_(film.bias)


class Backbone(nn.Module):
    """Its weights have torchvision's names. Tiny is a quarter as wide, with one block in each stage.

    The norms are frozen, so a sample's features do not depend on its batch.
    """

    def __init__(self, size: str) -> None:
        super().__init__()
        if size == "base":
            full = resnet18(norm_layer=FrozenBatchNorm2d)
            self.conv1, self.bn1 = full.conv1, full.bn1
            stages = [getattr(full, name) for name in STAGES]
        else:
            self.conv1, self.bn1 = nn.Conv2d(3, _TINY[0], 7, 2, 3, bias=False), FrozenBatchNorm2d(_TINY[0])
            stages = [nn.Sequential(BasicBlock(_TINY[0], _TINY[0], norm_layer=FrozenBatchNorm2d))]
            for narrow, wide in pairwise(_TINY):
                shortcut = nn.Sequential(conv1x1(narrow, wide, 2), FrozenBatchNorm2d(wide))
                stages.append(nn.Sequential(BasicBlock(narrow, wide, 2, shortcut, norm_layer=FrozenBatchNorm2d)))
        for name, stage in zip(STAGES, stages, strict=True):
            self.add_module(name, stage)
        self.stem_width: int = self.conv1.out_channels
        self.width: int = stages[-1][-1].conv2.out_channels
        self._scale = nn.Buffer(1 / (255 * torch.tensor(STD))[:, None, None], persistent=False)
        self._shift = nn.Buffer(-(torch.tensor(MEAN) / torch.tensor(STD))[:, None, None], persistent=False)

    def forward(self, images: Tensor, film: Tensor | None = None) -> Tensor:
        """uint8 (B, cameras, 3, H, W) to (B * cameras, width, H / 32, W / 32).

        `film` (B, 2 * stem_width) scales and shifts the first features, so that an instruction says what to look for.
        """
        pixels = images.flatten(0, 1).to(torch.float32, memory_format=torch.channels_last)
        features = _convolve(pixels.mul_(self._scale).add_(self._shift), self.conv1, self.bn1)
        features = functional.max_pool2d(features, 3, 2, 1)  # it commutes with what follows, and leaves a quarter of it
        if film is not None:
            gain, shift = film.repeat_interleave(images.shape[1], 0)[:, :, None, None].chunk(2, 1)
            features = torch.addcmul(shift, features, gain.exp())
        features = features.relu()
        for block in (block for name in STAGES for block in getattr(self, name)):
            inner = _convolve(_convolve(features, block.conv1, block.bn1).relu_(), block.conv2, block.bn2)
            features = (inner + (_convolve(features, *block.downsample) if block.downsample else features)).relu_()
        return features

    def load_pretrained(self, name: str) -> None:
        """From a safetensors file, or a hub repository with one."""
        path = name
        if not os.path.isfile(name):
            from huggingface_hub import hf_hub_download

            try:
                path = hf_hub_download(name, "model.safetensors")
            except Exception as error:  # the hub's client has errors of many unrelated classes
                found = f"--backbone-weights {name} is not a file, and the hub did not give it ({summary(error)})"
                raise ConfigError(f"{found}. Name a safetensors file, or none.") from None
        try:
            self.load_state_dict(
                {k: v for k, v in load_file(path).items() if not k.startswith("fc.") and "num_batches" not in k}
            )
        except (SafetensorError, RuntimeError) as error:
            found = f"{path} is not a safetensors file of this backbone's weights ({summary(error)[:200]})"
            raise ConfigError(f"{found}. ResNet-18's fit --size base.") from None
