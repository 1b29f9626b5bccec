"""The names that Diffusers gives the weights of Wan's VAE, turned into Wan's own."""

import re
from collections.abc import Mapping
from typing import TypeVar

T = TypeVar("T")

_IN_A_BLOCK = {
    "norm1": "residual.0",
    "conv1": "residual.2",
    "norm2": "residual.3",
    "conv2": "residual.6",
    "conv_shortcut": "shortcut",
}
_OTHERS = {
    "conv_in": "conv1",
    "norm_out": "head.0",
    "conv_out": "head.2",
    "mid_block.resnets.0": "middle.0",
    "mid_block.attentions.0": "middle.1",
    "mid_block.resnets.1": "middle.2",
    "post_quant_conv": "conv2",
    "quant_conv": "conv1",
    "downsampler": "downsamples.2",  # after a stage's two blocks
    "upsampler": "upsamples.3",  # or three
}


def _renamed(name: str, is_nested: bool) -> str:
    """Wan 2.2 nests blocks in stages, as Diffusers does. Wan 2.1 has one list, with four entries to a stage."""
    name = re.sub(r"(?<=\d\.)(norm[12]|conv[12]|conv_shortcut)\b", lambda match: _IN_A_BLOCK[match[0]], name)
    name = re.sub(rf"\b({'|'.join(map(re.escape, _OTHERS))})\b", lambda match: _OTHERS[match[0]], name)
    if is_nested:
        name = re.sub(r"(down|up)_blocks\.(\d+)\.resnets", r"\1samples.\2.\1samples", name)
    else:
        name = re.sub(r"up_blocks\.(\d+)\.resnets\.(\d+)", lambda at: f"upsamples.{4 * int(at[1]) + int(at[2])}", name)
        name = re.sub(r"up_blocks\.(\d+)\.upsamplers\.0", lambda at: f"upsamples.{4 * int(at[1]) + 3}", name)
    return re.sub(r"(down|up)_blocks", r"\1samples", name)


def with_wans_names(tensors: Mapping[str, T]) -> dict[str, T]:
    """Any others are left as they are."""
    if "quant_conv.weight" not in tensors:
        return dict(tensors)
    is_nested = any(".downsampler." in name for name in tensors)
    return {_renamed(name, is_nested): tensor for name, tensor in tensors.items()}
