"""A tiny tabletop task: pick up the block that the instruction names."""

import string
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike, NDArray

from roboshard.transforms.geometry import Pixels

Observation = dict[str, Any]
Point = NDArray[np.float64]
Shape = Callable[[Point, Point], Point]  # distances from its centre along x and y, to the distance from its edge

ACTION_NAMES = ("dx", "dy", "grip")
ENV_ID = "roboshard/Tabletop-v0"
FPS = 10
MAX_STEPS = 60
SIDE = 64  # pixels
CAMERAS = ("top", "wrist")
BLOCKS = {"red": (220, 45, 45), "green": (45, 175, 70), "blue": (50, 90, 230)}

SPEED = 0.1  # the most that a step moves along an axis; the table spans -1 .. 1
REACH = 0.12  # a block whose centre is this near is grasped
_SLIP = 0.008  # standard deviation of the error in each move
_HALF_BLOCK = 0.1
_WRIST_VIEW = 0.45  # from the gripper to the picture's edge


class TabletopEnv(gymnasium.Env[Observation, NDArray[np.float32]]):
    """The state is the gripper's x, y and closure. The blocks' places show only in the pictures.

    An action is (dx, dy, grip), each in -1 .. 1, and a grip above 0 closes. Closing on a block ends the episode, with
    reward 1 and `info["is_success"]` if it is the one named.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": FPS}  # noqa: RUF012 - as Gymnasium declares it

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self.action_space = spaces.Box(-1, 1, (3,), np.float32)
        self.observation_space = spaces.Dict(
            {
                "images": spaces.Dict({name: spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8) for name in CAMERAS}),
                "state": spaces.Box(-1, 1, (3,), np.float32),
                "instruction": spaces.Text(40, charset=string.ascii_lowercase + " "),
            }
        )
        self._gripper: Point = np.zeros(2)
        self._blocks: Point = np.zeros((len(BLOCKS), 2))
        self._target = 0
        self._closed = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """`options={"target": "red"}` names the block, and leaves the seed's scene as it is."""
        super().reset(seed=seed)
        while True:
            places = self.np_random.uniform(-0.8, 0.8, (len(BLOCKS) + 1, 2))
            distances = np.linalg.norm(places[:, None] - places, axis=2)
            if distances[np.triu_indices(len(places), 1)].min() > 0.45:
                break
        self._gripper, self._blocks, self._closed = places[0], places[1:], False
        self._target = int(self.np_random.integers(len(BLOCKS)))
        if options and "target" in options:
            self._target = list(BLOCKS).index(options["target"])
        return self._observe(), {"is_success": False}

    def step(self, action: ArrayLike) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        command = np.clip(np.asarray(action, np.float64), -1, 1)
        if command.shape != (3,) or np.isnan(command).any():
            raise ValueError(f"An action is three numbers (dx, dy, grip), not {action!r}.")
        self._gripper = np.clip(self._gripper + SPEED * command[:2] + self.np_random.normal(0, _SLIP, 2), -1, 1)
        # Only the act of closing grasps, so sweeping the table with a closed gripper gains nothing.
        closing, self._closed = command[2] > 0 and not self._closed, bool(command[2] > 0)
        grasped = (np.linalg.norm(self._blocks - self._gripper, axis=1) < REACH) & closing
        success = bool(grasped[self._target])
        return self._observe(), float(success), bool(grasped.any()), False, {"is_success": success}

    def expert_action(self) -> NDArray[np.float32]:
        """What the scripted expert, who knows where the block is, does now."""
        way = (self._blocks[self._target] - self._gripper) / SPEED
        close = np.linalg.norm(way) * SPEED < REACH / 2 and not self._closed
        return np.array([*(way / max(1, np.linalg.norm(way))), 1 if close else -1], np.float32)

    def render(self) -> Any:
        return np.concatenate(list(self._observe()["images"].values()), axis=1)

    def _observe(self) -> Observation:
        return {
            "images": {"top": self._picture(np.zeros(2), 1.0), "wrist": self._picture(self._gripper, _WRIST_VIEW)},
            "state": np.array([*self._gripper, self._closed], np.float32),
            "instruction": f"pick up the {list(BLOCKS)[self._target]} block",
        }

    def _picture(self, centre: Point, view: float) -> Pixels:
        pixel = 2 * view / SIDE
        steps = (np.arange(SIDE) + 0.5) * pixel - view
        x, y = centre[0] + steps, centre[1] - steps
        planes = np.full((3, SIDE, SIDE), 70, np.float32)

        def paint(place: Point, extent: float, distance: Shape, colour: tuple[int, int, int]) -> None:
            """Fill where the distance is negative. Soft edges show a place more finely than whole pixels do."""
            across, down = abs(x - place[0]), abs(y - place[1])
            columns, rows = ((side < extent + pixel).nonzero()[0] for side in (across, down))
            if len(columns) and len(rows):
                box = slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)
                cover = 0.5 - distance(across[box[1]], down[box[0], None]) / pixel
                part = planes[:, box[0], box[1]]
                part += cover.clip(0, 1).astype(np.float32) * (np.array(colour, np.float32)[:, None, None] - part)

        paint(np.zeros(2), 1.0, lambda a, b: np.maximum(a, b) - 1.0, (215, 200, 170))
        for place, colour in zip(self._blocks, BLOCKS.values(), strict=True):
            paint(place, _HALF_BLOCK, lambda a, b: np.maximum(a, b) - _HALF_BLOCK, colour)
        radius = 0.06 if self._closed else 0.16
        paint(self._gripper, radius + 0.02, lambda a, b: abs(np.hypot(a, b) - radius) - 0.02, (25, 25, 25))
        return np.stack(list((planes + 0.5).astype(np.uint8)), -1)


gymnasium.register(ENV_ID, "roboshard.train.tabletop:TabletopEnv", max_episode_steps=MAX_STEPS)
