"""The image encoder of both built-in policies: a ResNet-18, or a smaller ResNet that trains on a CPU.

An instruction can steer it through FiLM (feature-wise linear modulation), which scales and shifts each channel of the
features after the first convolution, the stem.
"""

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

IMAGENET_WEIGHTS = "timm/resnet18.a1_in1k"  # a repository on the Hugging Face hub
IMAGENET_MEAN = (0.485, 0.456, 0.406)  # of red, green and blue, on a scale of 0 to 1
IMAGENET_STD = (0.229, 0.224, 0.225)

_STAGE_NAMES = ("layer1", "layer2", "layer3", "layer4")
_TINY_STAGE_WIDTHS = (16, 32, 64, 128)


def init_film_layer(layer: nn.Linear, size: str) -> None:
    """Initialize the layer that computes a backbone's FiLM input.

    At size "base" it starts at zero, so that it does not disturb a pretrained backbone. At "tiny" it keeps its random
    weights, since a new backbone learns sooner if the instructions matter from the start.
    """
    if size == "base":
        nn.init.zeros_(layer.weight)
        nn.init.zeros_(layer.bias)


def _conv_and_norm(features: Tensor, conv: nn.Conv2d, norm: FrozenBatchNorm2d) -> Tensor:
    """Compute `norm(conv(features))` as one convolution.

    Folding the norm into the kernel saves two passes over the far larger features, and two more in the backward pass.
    """
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    bias = norm.bias - norm.running_mean * scale
    kernel = conv.weight * scale[:, None, None, None]
    return functional.conv2d(features, kernel, bias, conv.stride, conv.padding)


def _run_block(features: Tensor, block: BasicBlock) -> Tensor:
    """Compute `block(features)`, with the block's norms folded into its convolutions."""
    residual = _conv_and_norm(features, block.conv1, block.bn1).relu_()
    residual = _conv_and_norm(residual, block.conv2, block.bn2)
    shortcut = features
    if block.downsample:
        conv, norm = block.downsample
        shortcut = _conv_and_norm(features, conv, norm)
    return (residual + shortcut).relu_()


def _tiny_stages() -> list[nn.Sequential]:
    """Four stages of one block each. Every stage after the first halves the resolution."""
    stem_width = _TINY_STAGE_WIDTHS[0]
    stages = [nn.Sequential(BasicBlock(stem_width, stem_width, norm_layer=FrozenBatchNorm2d))]
    for in_width, out_width in pairwise(_TINY_STAGE_WIDTHS):
        downsample = nn.Sequential(conv1x1(in_width, out_width, stride=2), FrozenBatchNorm2d(out_width))
        block = BasicBlock(in_width, out_width, stride=2, downsample=downsample, norm_layer=FrozenBatchNorm2d)
        stages.append(nn.Sequential(block))
    return stages


class Backbone(nn.Module):
    """A ResNet without its classifier, whose weights have torchvision's names.

    Its batch norms are frozen, so a sample's features do not depend on the rest of its batch.

    Args:
        size: "base" for ResNet-18, or "tiny" for a network a quarter as wide, with one block in each stage.

    Attributes:
        stem_width: The channels after the first convolution, which FiLM modulates.
        width: The channels of the output.
    """

    def __init__(self, size: str) -> None:
        super().__init__()
        if size == "base":
            resnet = resnet18(norm_layer=FrozenBatchNorm2d)
            self.conv1 = resnet.conv1
            self.bn1 = resnet.bn1
            stages = [getattr(resnet, name) for name in _STAGE_NAMES]
        else:
            self.conv1 = nn.Conv2d(3, _TINY_STAGE_WIDTHS[0], kernel_size=7, stride=2, padding=3, bias=False)
            self.bn1 = FrozenBatchNorm2d(_TINY_STAGE_WIDTHS[0])
            stages = _tiny_stages()
        for name, stage in zip(_STAGE_NAMES, stages, strict=True):
            self.add_module(name, stage)
        last_block = stages[-1][-1]
        self.stem_width: int = self.conv1.out_channels
        self.width: int = last_block.conv2.out_channels

        # pixel * scale + shift is (pixel / 255 - mean) / std.
        mean = torch.tensor(IMAGENET_MEAN)[:, None, None]
        std = torch.tensor(IMAGENET_STD)[:, None, None]
        self._pixel_scale = nn.Buffer(1 / (255 * std), persistent=False)
        self._pixel_shift = nn.Buffer(-(mean / std), persistent=False)

    def forward(self, images: Tensor, film: Tensor | None = None) -> Tensor:
        """Turn uint8 images (B, cameras, 3, H, W) into feature maps (B * cameras, width, H / 32, W / 32).

        `film` (B, 2 * stem_width) has a log gain for each of the stem's channels, and then a shift for each.
        """
        pixels = images.flatten(0, 1).to(torch.float32, memory_format=torch.channels_last)
        pixels.mul_(self._pixel_scale).add_(self._pixel_shift)
        features = _conv_and_norm(pixels, self.conv1, self.bn1)
        # Pooling commutes with FiLM's positive gain and the ReLU. Done first, it leaves them a quarter of the work.
        features = functional.max_pool2d(features, kernel_size=3, stride=2, padding=1)
        if film is not None:
            film_by_image = film.repeat_interleave(images.shape[1], dim=0)
            log_gain, shift = film_by_image[:, :, None, None].chunk(2, dim=1)
            features = torch.addcmul(shift, features, log_gain.exp())
        features = features.relu()
        for name in _STAGE_NAMES:
            for block in getattr(self, name):
                features = _run_block(features, block)
        return features

    def load_pretrained(self, name: str) -> None:
        """Load the weights from a safetensors file, or from the `model.safetensors` of a hub repository."""
        path = name if os.path.isfile(name) else _download_weights(name)
        try:
            # The backbone has no classifier (`fc`), and frozen norms do not count batches.
            weights = {
                key: weight
                for key, weight in load_file(path).items()
                if not key.startswith("fc.") and "num_batches" not in key
            }
            self.load_state_dict(weights)
        except (SafetensorError, RuntimeError) as error:
            raise ConfigError(
                f"{path} is not a safetensors file of this backbone's weights ({summary(error)[:200]}). "
                "ResNet-18's fit --size base."
            ) from None


def _download_weights(repository: str) -> str:
    """Fetch a hub repository's weights into the hub's cache, and return the file's path."""
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(repository, "model.safetensors")
    except Exception as error:  # The hub's client raises errors of many unrelated classes.
        raise ConfigError(
            f"--backbone-weights {repository} is not a file, and the hub did not give it ({summary(error)}). "
            "Name a safetensors file, or none."
        ) from None
