"""The usual choices for known datasets. A flag overrides the matching field."""

from dataclasses import dataclass

from pipeline.recipe import Names
from pipeline.transforms import FirstText, KeepIf, Transform


@dataclass(frozen=True)
class Preset:
    cameras: Names | None = None
    action: Names | None = None
    state: Names | None = None
    instruction: str | None = None
    transforms: tuple[Transform, ...] = ()


PRESETS = {
    "none": Preset(),
    "droid": Preset(
        cameras=("exterior_1_left", "exterior_2_left", "wrist_left"),
        action=("action",),  # seven joint positions, then the gripper
        state=("observation.state",),
        instruction="instruction",
        transforms=(
            KeepIf("is_episode_successful"),
            FirstText(("language_instruction", "language_instruction_2", "language_instruction_3"), "instruction"),
        ),
    ),
}
