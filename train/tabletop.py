"""A tiny simulated robot task, as a Gymnasium environment: pick up the block that the instruction names.

`roboshard demo` records its scripted expert, and it is the default environment for playing a robot's policy.
Importing this module registers it as `roboshard/Tabletop-v0`. Positions and lengths are in table units: the table
spans -1 .. 1 along x (to the right in a picture) and along y (upward).
"""

import string
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike, NDArray

from roboshard.transforms.geometry import Pixels

Observation = dict[str, Any]
Coordinates = NDArray[np.float64]
Colour = tuple[int, int, int]  # RGB, 0 .. 255
# Maps absolute x and y offsets from a shape's centre to the distance from its edge, which is negative inside it.
SignedDistance = Callable[[Coordinates, Coordinates], Coordinates]

ENV_ID = "roboshard/Tabletop-v0"
ACTION_NAMES = ("dx", "dy", "grip")
STATE_NAMES = ("x", "y", "closed")
CAMERAS = ("top", "wrist")
BLOCKS = {"red": (220, 45, 45), "green": (45, 175, 70), "blue": (50, 90, 230)}
FPS = 10
MAX_STEPS = 60

_MAX_MOVE = 0.1  # how far an action of 1 moves the gripper along an axis
_MOVE_NOISE = 0.008  # the standard deviation of the error in each move
_GRASP_RADIUS = 0.12  # closing the gripper grasps a block whose centre is nearer than this
_START_RANGE = 0.8  # the gripper and the blocks start within this distance of the centre along each axis
_MIN_START_DISTANCE = 0.45  # between any two of the gripper and the blocks

_IMAGE_SIZE = 64  # pixels along each side
_TABLE_HALF_WIDTH = 1.0
_BLOCK_HALF_WIDTH = 0.1
_WRIST_VIEW_HALF_WIDTH = 0.45
_OPEN_GRIPPER_RADIUS = 0.16  # the gripper is drawn as a ring
_CLOSED_GRIPPER_RADIUS = 0.06
_RING_HALF_THICKNESS = 0.02
_FLOOR_GREY = 70
_TABLE_COLOUR = (215, 200, 170)
_GRIPPER_COLOUR = (25, 25, 25)


class TabletopEnv(gymnasium.Env[Observation, NDArray[np.float32]]):
    """A gripper above a table with a red, a green and a blue block.

    An observation has `images` (`top` and `wrist`, uint8 (64, 64, 3)), `state` (float32 x, y, closed) and
    `instruction`. The blocks' positions show only in the images.

    An action is (dx, dy, grip), each in -1 .. 1, and a grip above 0 closes the gripper. Closing it on any block ends
    the episode. If that is the named block, the reward is 1 and `info["is_success"]` is true.

    Args:
        render_mode: "rgb_array" or None, as in Gymnasium.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": FPS}  # noqa: RUF012 - as Gymnasium declares it

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self.action_space = spaces.Box(-1, 1, (3,), np.float32)
        image_shape = (_IMAGE_SIZE, _IMAGE_SIZE, 3)
        self.observation_space = spaces.Dict(
            {
                "images": spaces.Dict({name: spaces.Box(0, 255, image_shape, np.uint8) for name in CAMERAS}),
                "state": spaces.Box(-1, 1, (3,), np.float32),
                "instruction": spaces.Text(40, charset=string.ascii_lowercase + " "),
            }
        )
        self._gripper_position: Coordinates = np.zeros(2)
        self._block_positions: Coordinates = np.zeros((len(BLOCKS), 2))
        self._target_index = 0  # which of BLOCKS the instruction names
        self._is_closed = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Start an episode. `options={"target": "red"}` chooses the block to name, without changing the scene."""
        super().reset(seed=seed)
        positions = self._draw_start_positions()
        self._gripper_position = positions[0]
        self._block_positions = positions[1:]
        self._is_closed = False
        self._target_index = int(self.np_random.integers(len(BLOCKS)))
        if options and "target" in options:
            self._target_index = list(BLOCKS).index(options["target"])
        return self._observe(), {"is_success": False}

    def step(self, action: ArrayLike) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        command = np.clip(np.asarray(action, np.float64), -1, 1)
        if command.shape != (3,) or np.isnan(command).any():
            raise ValueError(f"An action is three numbers (dx, dy, grip), not {action!r}.")
        noise = self.np_random.normal(0, _MOVE_NOISE, 2)
        self._gripper_position = np.clip(self._gripper_position + _MAX_MOVE * command[:2] + noise, -1, 1)

        # Only the act of closing grasps, so sweeping the table with a closed gripper gains nothing.
        was_closed = self._is_closed
        self._is_closed = bool(command[2] > 0)
        is_closing = self._is_closed and not was_closed
        distances = np.linalg.norm(self._block_positions - self._gripper_position, axis=1)
        grasped = (distances < _GRASP_RADIUS) & is_closing

        success = bool(grasped[self._target_index])
        terminated = bool(grasped.any())
        truncated = False  # the time limit is a wrapper that gymnasium.make adds
        return self._observe(), float(success), terminated, truncated, {"is_success": success}

    def expert_action(self) -> NDArray[np.float32]:
        """The scripted expert's action (3,): go straight to the named block, and close the gripper when near it."""
        # The offset is in units of the action, so its length is the number of steps that are left.
        offset = (self._block_positions[self._target_index] - self._gripper_position) / _MAX_MOVE
        steps_left = np.linalg.norm(offset)
        dx, dy = offset / max(1, steps_left)
        is_near = steps_left * _MAX_MOVE < _GRASP_RADIUS / 2
        grip = 1 if is_near and not self._is_closed else -1
        return np.array([dx, dy, grip], np.float32)

    def render(self) -> Any:
        """Both cameras' images side by side, as uint8 (64, 128, 3)."""
        return np.concatenate(list(self._observe()["images"].values()), axis=1)

    def _draw_start_positions(self) -> Coordinates:
        """Random positions (4, 2) for the gripper and then the blocks, drawn again until all are well apart."""
        while True:
            positions = self.np_random.uniform(-_START_RANGE, _START_RANGE, (len(BLOCKS) + 1, 2))
            distances = np.linalg.norm(positions[:, None] - positions, axis=2)
            distinct_pairs = np.triu_indices(len(positions), 1)
            if distances[distinct_pairs].min() > _MIN_START_DISTANCE:
                return positions

    def _observe(self) -> Observation:
        x, y = self._gripper_position
        return {
            "images": {
                "top": self._render_camera(np.zeros(2), _TABLE_HALF_WIDTH),
                "wrist": self._render_camera(self._gripper_position, _WRIST_VIEW_HALF_WIDTH),
            },
            "state": np.array([x, y, self._is_closed], np.float32),
            "instruction": f"pick up the {list(BLOCKS)[self._target_index]} block",
        }

    def _render_camera(self, centre: Coordinates, half_width: float) -> Pixels:
        """The view from above of the square that reaches `half_width` from `centre` in each direction."""
        canvas = _Canvas(centre, half_width)
        canvas.paint_square(np.zeros(2), _TABLE_HALF_WIDTH, _TABLE_COLOUR)
        for position, colour in zip(self._block_positions, BLOCKS.values(), strict=True):
            canvas.paint_square(position, _BLOCK_HALF_WIDTH, colour)
        radius = _CLOSED_GRIPPER_RADIUS if self._is_closed else _OPEN_GRIPPER_RADIUS
        canvas.paint_ring(self._gripper_position, radius, _GRIPPER_COLOUR)
        return canvas.to_pixels()


class _Canvas:
    """A camera's image while it is painted. Edges are anti-aliased, so positions show more finely than a pixel."""

    def __init__(self, centre: Coordinates, half_width: float) -> None:
        self._pixel_width = 2 * half_width / _IMAGE_SIZE
        pixel_offsets = (np.arange(_IMAGE_SIZE) + 0.5) * self._pixel_width - half_width
        self._column_x = centre[0] + pixel_offsets
        self._row_y = centre[1] - pixel_offsets
        self._channels = np.full((3, _IMAGE_SIZE, _IMAGE_SIZE), _FLOOR_GREY, np.float32)

    def paint_square(self, centre: Coordinates, half_width: float, colour: Colour) -> None:
        def signed_distance(dx: Coordinates, dy: Coordinates) -> Coordinates:
            return np.maximum(dx, dy) - half_width

        self._paint(centre, half_width, signed_distance, colour)

    def paint_ring(self, centre: Coordinates, radius: float, colour: Colour) -> None:
        def signed_distance(dx: Coordinates, dy: Coordinates) -> Coordinates:
            return abs(np.hypot(dx, dy) - radius) - _RING_HALF_THICKNESS

        self._paint(centre, radius + _RING_HALF_THICKNESS, signed_distance, colour)

    def to_pixels(self) -> Pixels:
        """The finished image, as uint8 (height, width, 3)."""
        rounded = (self._channels + 0.5).astype(np.uint8)
        return np.stack(list(rounded), -1)

    def _paint(self, centre: Coordinates, extent: float, signed_distance: SignedDistance, colour: Colour) -> None:
        """Blend in a shape that reaches at most `extent` from `centre`. Only its bounding box is computed."""
        dx = abs(self._column_x - centre[0])
        dy = abs(self._row_y - centre[1])
        (near_columns,) = (dx < extent + self._pixel_width).nonzero()
        (near_rows,) = (dy < extent + self._pixel_width).nonzero()
        if len(near_columns) == 0 or len(near_rows) == 0:
            return
        columns = slice(near_columns[0], near_columns[-1] + 1)
        rows = slice(near_rows[0], near_rows[-1] + 1)
        # A pixel whose centre lies on the shape's edge is half covered.
        coverage = 0.5 - signed_distance(dx[columns], dy[rows, None]) / self._pixel_width
        opacity = coverage.clip(0, 1).astype(np.float32)
        box = self._channels[:, rows, columns]
        box += opacity * (np.array(colour, np.float32)[:, None, None] - box)


gymnasium.register(ENV_ID, "roboshard.train.tabletop:TabletopEnv", max_episode_steps=MAX_STEPS)
