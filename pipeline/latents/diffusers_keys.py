"""Renaming the tensors of a Wan VAE checkpoint from Diffusers' naming to Wan's own, which diffsynth's model expects."""

import re
from collections.abc import Mapping
from typing import TypeVar

T = TypeVar("T")

# Both tables go from Diffusers' name to Wan's.
_RESIDUAL_BLOCK_LAYERS = {
    "norm1": "residual.0",
    "conv1": "residual.2",
    "norm2": "residual.3",
    "conv2": "residual.6",
    "conv_shortcut": "shortcut",
}
_OTHER_MODULES = {
    "conv_in": "conv1",
    "norm_out": "head.0",
    "conv_out": "head.2",
    "mid_block.resnets.0": "middle.0",
    "mid_block.attentions.0": "middle.1",
    "mid_block.resnets.1": "middle.2",
    "post_quant_conv": "conv2",
    "quant_conv": "conv1",
    "downsampler": "downsamples.2",  # it follows the two residual blocks of an encoder stage
    "upsampler": "upsamples.3",  # it follows the three residual blocks of a decoder stage
}
_RESIDUAL_BLOCK_LAYER = re.compile(r"(?<=\d\.)(norm[12]|conv[12]|conv_shortcut)\b")  # after the block's number
_OTHER_MODULE = re.compile(rf"\b({'|'.join(map(re.escape, _OTHER_MODULES))})\b")
_BLOCKS_PER_DECODER_STAGE = 3


def with_wan_names(tensors: Mapping[str, T]) -> dict[str, T]:
    """Return a VAE's state dict with Wan's names. One that does not have Diffusers' names is returned unchanged."""
    if "quant_conv.weight" not in tensors:
        return dict(tensors)
    is_wan_2_2 = any(".downsampler." in name for name in tensors)
    return {_wan_name(name, is_wan_2_2): tensor for name, tensor in tensors.items()}


def _wan_name(name: str, is_wan_2_2: bool) -> str:
    name = _RESIDUAL_BLOCK_LAYER.sub(lambda match: _RESIDUAL_BLOCK_LAYERS[match[0]], name)
    name = _OTHER_MODULE.sub(lambda match: _OTHER_MODULES[match[0]], name)
    if is_wan_2_2:
        # Wan 2.2 nests the blocks in stages, as Diffusers does.
        name = re.sub(r"(down|up)_blocks\.(\d+)\.resnets", r"\1samples.\2.\1samples", name)
    else:
        # Wan 2.1's decoder is one flat list, in which each stage's blocks are followed by its upsampler.
        name = re.sub(r"up_blocks\.(\d+)\.resnets\.(\d+)", lambda match: _flat_name(match[1], int(match[2])), name)
        name = re.sub(
            r"up_blocks\.(\d+)\.upsamplers\.0", lambda match: _flat_name(match[1], _BLOCKS_PER_DECODER_STAGE), name
        )
    return re.sub(r"(down|up)_blocks", r"\1samples", name)


def _flat_name(stage: str, index_in_stage: int) -> str:
    entries_per_stage = _BLOCKS_PER_DECODER_STAGE + 1
    return f"upsamples.{int(stage) * entries_per_stage + index_in_stage}"
