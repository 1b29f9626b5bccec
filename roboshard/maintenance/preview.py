"""Drawing an episode from the shards, as a contact sheet (a grid of evenly spaced steps) or as a video.

Every page has a title and the instruction at the top, then the pictures, then a plot of the action with its legend.
The command `roboshard preview` is in pipeline/preview.py, since it can also decode latents. All sizes are in pixels.
"""

import colorsys
import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from roboshard.atomic import new_file
from roboshard.format.manifest import Camera
from roboshard.format.npy import Array
from roboshard.store.origins import Origins
from roboshard.store.playback import Playback
from roboshard.transforms.geometry import Pixels, centre

_FONT_SIZE = 14
_LINE_HEIGHT = 20
_MARGIN = 8
_PICTURES_TOP = 2 * _LINE_HEIGHT + 2 * _MARGIN  # below the title and the instruction
_PICTURE_GAP = 2
_PLOT_HEIGHT = 160
_PLOT_PADDING = 4
_BLACK = (30, 30, 30)
_GREY = (170, 170, 170)

_MAX_CURVES = 32
_MAX_NAME_LENGTH = 30
_MAX_INSTRUCTION_LENGTH = 400

_SHEET_COLUMNS = 8
_SHEET_PICTURE_WIDTH = 160
_VIDEO_PICTURE_HEIGHT = 288
_MIN_VIDEO_WIDTH = 640
_FALLBACK_FPS = 10  # for a version whose source gave no rate

_GREEN_DEPTH = 1000.0  # millimetres; nearer is redder, and farther is bluer
_BLUE_HUE = 170.0  # on Pillow's scale of 0 to 255, where red is 0


class _Box(NamedTuple):
    """Where a picture goes, counted from the corner of the page's area for pictures. Its label takes one line more."""

    left: int
    top: int
    width: int
    height: int


class _SheetRow(NamedTuple):
    camera: Camera
    name: str
    pictures: Sequence[Pixels | None]  # one for each column, or None where the video was missing


def _load_font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    for name in ("NotoSansCJK-Regular.ttc", "DejaVuSans.ttf"):  # Pillow's own font has Latin letters only
        with contextlib.suppress(OSError):
            return ImageFont.truetype(name, _FONT_SIZE)
    return ImageFont.load_default(_FONT_SIZE)


def _title(episode: Playback) -> str:
    version = episode.version
    title = f"{version.name}@{version.id[:12]}, episode {episode.number} ({episode.split}), {episode.length:,} steps"
    origin = Origins.of_version(version).find(episode.number)
    if origin:
        source_name = origin.source.rstrip("/").rpartition("/")[2]
        title += f"; episode {origin.episode} of {source_name}"
    return title


def _curve_colour(dimension: int) -> tuple[int, int, int]:
    hue = dimension * 0.618 % 1  # steps of the golden ratio keep any number of hues apart
    red, green, blue = colorsys.hsv_to_rgb(hue, 0.85, 0.75)
    return round(255 * red), round(255 * green), round(255 * blue)


class _PageLayout:
    """Makes the pages of one episode. What they all share, which is the title and the plot, is drawn only once."""

    def __init__(self, episode: Playback, width: int, pictures_height: int) -> None:
        """`width` and `pictures_height` are the size of the area for pictures, with their labels."""
        self._episode = episode
        self._font = _load_font()
        self._width = width
        self._plot_top = _PICTURES_TOP + pictures_height + _MARGIN
        self._plot_bottom = self._plot_top + _PLOT_HEIGHT

        names = [name[:_MAX_NAME_LENGTH] for name in episode.version.manifest.action.names[:_MAX_CURVES]]
        legend_entry_width = round(2 * _MARGIN + max(self._font.getlength(name) for name in names))
        legend_columns = max(1, width // legend_entry_width)
        legend_rows = math.ceil(len(names) / legend_columns)
        page_height = self._plot_bottom + 2 * _MARGIN + _LINE_HEIGHT * legend_rows

        self._background = Image.new("RGB", (width + 2 * _MARGIN, page_height), "white")
        draw = ImageDraw.Draw(self._background)
        draw.text((_MARGIN, _MARGIN), _title(episode), _BLACK, self._font)
        self._draw_plot(draw, names, legend_columns)

    def _draw_plot(self, draw: ImageDraw.ImageDraw, names: Sequence[str], legend_columns: int) -> None:
        """A curve for each dimension of the action, scaled to its own range. A constant one runs through the middle."""
        draw.rectangle((_MARGIN, self._plot_top, _MARGIN + self._width, self._plot_bottom), outline=_GREY)
        action = self._episode.track("action")[:, :_MAX_CURVES]
        spread = np.ptp(action, axis=0)
        levels = np.divide(action - action.min(axis=0), spread, out=np.full(action.shape, 0.5), where=spread > 0)
        y = self._plot_bottom - _PLOT_PADDING - levels * (_PLOT_HEIGHT - 2 * _PLOT_PADDING)  # (steps, dimensions)

        for dimension, name in enumerate(names):
            colour = _curve_colour(dimension)
            points = [(self._x(step), y[step, dimension]) for step in range(len(y))]
            draw.line(points, colour, width=2)
            row, column = divmod(dimension, legend_columns)
            left = _MARGIN + column * (self._width // legend_columns)
            top = self._plot_bottom + _MARGIN + row * _LINE_HEIGHT
            draw.text((left, top), name, colour, self._font)

    def _x(self, step: int) -> float:
        return _MARGIN + self._width * step / max(1, self._episode.length - 1)

    def new_page(self, instruction: str, marked_steps: Sequence[int]) -> Image.Image:
        """A page without pictures, whose plot has a vertical line at each of the marked steps."""
        page = self._background.copy()
        draw = ImageDraw.Draw(page)
        one_line = " ".join(instruction.split())[:_MAX_INSTRUCTION_LENGTH]
        draw.text((_MARGIN, _MARGIN + _LINE_HEIGHT), one_line or "(no instruction)", _BLACK, self._font)
        for step in marked_steps:
            x = self._x(step)
            draw.line((x, self._plot_top, x, self._plot_bottom), _BLACK)
        return page

    def add_picture(self, page: Image.Image, picture: Pixels | None, box: _Box, label: str) -> None:
        """Draw a label on the page, and below it the picture, scaled to fill its box."""
        left = _MARGIN + box.left
        top = _PICTURES_TOP + box.top
        if picture is None:
            label += ": no video"
        else:
            size = (box.width - _PICTURE_GAP, box.height - _PICTURE_GAP)
            page.paste(Image.fromarray(picture).resize(size, Image.Resampling.BILINEAR), (left, top + _LINE_HEIGHT))
        ImageDraw.Draw(page).text((left, top), label, _BLACK, self._font)


def _colour_depth(depth: Array) -> Pixels:
    """A depth map (H, W) in millimetres as RGB. Red is near, blue is far and black is unknown, on a fixed scale."""
    hue = _BLUE_HUE * depth / (depth + _GREEN_DEPTH)
    saturation = np.full(depth.shape, 220)
    brightness = np.where(depth > 0, 255, 0)
    channels = [Image.fromarray(channel.astype(np.uint8)) for channel in (hue, saturation, brightness)]
    return np.asarray(Image.merge("HSV", channels).convert("RGB"))


def _as_rgb(array: Array | None) -> Pixels | None:
    if array is not None and array.ndim == 2:  # a depth map has no axis of channels
        return _colour_depth(array)
    return array


def drawn_fields(episode: Playback, steps: Sequence[int]) -> Iterator[list[Pixels | None]]:
    """Read the pictures and depth maps of some steps, all as RGB.

    Args:
        episode: The episode to read.
        steps: The steps, counted from the episode's first.

    Yields:
        For each step, uint8 (H, W, 3) for each camera and then each depth map, or None where its video was missing.
    """
    all_fields = range(len(episode.version.manifest.fields))
    for arrays in episode.fields(steps, all_fields):
        yield [_as_rgb(array) for array in arrays]


def _other_side(side: int, numerator: int, denominator: int) -> int:
    """A picture's second side for an aspect ratio, within bounds that keep an odd shape from spoiling the page."""
    return min(max(round(side * numerator / denominator), 8), 4 * side)


def _column_positions(count: int) -> list[int]:
    """Evenly spaced positions among `count`, from the first to the last, one for each column of a sheet."""
    positions: list[int] = np.unique(np.linspace(0, count - 1, _SHEET_COLUMNS).round().astype(int)).tolist()
    return positions


def _draw_sheet(episode: Playback, instruction: str, steps: Sequence[int], rows: Sequence[_SheetRow]) -> Image.Image:
    """A grid with a column for each step. Each picture is labelled with its frame's number in the recording."""
    width = _SHEET_PICTURE_WIDTH
    heights = [_other_side(width, row.camera.height, row.camera.width) for row in rows]
    tops = [sum(heights[:index]) + _LINE_HEIGHT * index for index in range(len(rows))]
    layout = _PageLayout(episode, _SHEET_COLUMNS * width, sum(heights) + _LINE_HEIGHT * len(rows))
    page = layout.new_page(instruction, steps)
    for row, top, height in zip(rows, tops, heights, strict=True):
        for column, (step, picture) in enumerate(zip(steps, row.pictures, strict=True)):
            label = str(episode.first_frame + step)
            if column == 0:
                label += f"  {row.name}"
            layout.add_picture(page, picture, _Box(column * width, top, width, height), label)
    return page


def contact_sheet(episode: Playback) -> Image.Image:
    """Draw up to eight evenly spaced steps of an episode, with a row for each camera and each depth map."""
    steps = _column_positions(episode.length)
    pictures_by_step = list(drawn_fields(episode, steps))
    rows = []
    for index, field in enumerate(episode.version.manifest.fields):
        rows.append(_SheetRow(field.camera, field.camera.name, [pictures[index] for pictures in pictures_by_step]))
    distinct_instructions = dict.fromkeys(episode.instructions())
    return _draw_sheet(episode, "  >  ".join(distinct_instructions), steps, rows)


def comparison_sheet(episode: Playback, steps: range, decoded: Mapping[Camera, Pixels]) -> Image.Image:
    """Draw frames that were decoded from latents, each camera's below its stored frames if the version has those.

    Args:
        episode: The episode that the latents are of.
        steps: The steps that the decoded frames stand for, counted from the episode's first.
        decoded: For each camera, uint8 (frames, H, W, 3), with a frame for each of those steps.
    """
    positions = _column_positions(len(steps))
    shown_steps = [steps[position] for position in positions]
    stored_names = [camera.name for camera in episode.version.manifest.cameras]
    pictures_by_step = list(episode.pictures(shown_steps))
    rows = []
    for camera, video in decoded.items():
        if camera.name in stored_names:
            index = stored_names.index(camera.name)
            rows.append(_SheetRow(camera, camera.name, [pictures[index] for pictures in pictures_by_step]))
        rows.append(_SheetRow(camera, f"{camera.name}, decoded", [video[position] for position in positions]))
    return _draw_sheet(episode, episode.instructions()[steps[0]], shown_steps, rows)


def write_video(episode: Playback, path: Path) -> None:
    """Write an episode as an .mp4 file, with a page for each step and the cameras side by side."""
    from roboshard.video_file import VideoFile  # it needs PyAV, which the base install leaves out

    manifest = episode.version.manifest
    cameras = [field.camera for field in manifest.fields]
    height = _VIDEO_PICTURE_HEIGHT
    widths = [_other_side(height, camera.width, camera.height) for camera in cameras]
    boxes = [_Box(sum(widths[:index]), 0, width, height) for index, width in enumerate(widths)]
    pictures_height = height + _LINE_HEIGHT if cameras else 0
    layout = _PageLayout(episode, max(_MIN_VIDEO_WIDTH, sum(widths)), pictures_height)
    instructions = episode.instructions()

    with new_file(path) as draft, VideoFile(draft, manifest.fps or _FALLBACK_FPS, keyframes=30) as video:
        for step, pictures in enumerate(drawn_fields(episode, range(episode.length))):
            page = layout.new_page(instructions[step], [step])
            for camera, picture, box in zip(cameras, pictures, boxes, strict=True):
                layout.add_picture(page, picture, box, f"{episode.first_frame + step}  {camera.name}")
            even_size = (page.height + page.height % 2, page.width + page.width % 2)  # as most players need
            video.add(centre(np.asarray(page), even_size))
