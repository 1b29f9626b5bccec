"""Drawing an episode as it lies in the shards, as a contact sheet or a video."""

import colorsys
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from roboshard.atomic import new_file
from roboshard.format.manifest import Camera
from roboshard.format.npy import Array
from roboshard.store.origins import Origins
from roboshard.store.playback import Playback
from roboshard.transforms.geometry import Pixels, centre

_COLUMNS = 8  # of a contact sheet
_LINE, _MARGIN, _CURVES = 20, 8, 160  # pixels
_MOST_CURVES = 32
_HALFWAY = 1000.0  # the millimetres that are shown in green
_INK, _FAINT = (30, 30, 30), (170, 170, 170)


def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    for name in ("NotoSansCJK-Regular.ttc", "DejaVuSans.ttf"):  # Pillow's own has Latin letters only
        with contextlib.suppress(OSError):
            return ImageFont.truetype(name, 14)
    return ImageFont.load_default(14)


class _Page:
    """A title, the instruction, room for pictures, and the action's curves, each scaled to its own range."""

    def __init__(self, episode: Playback, width: int, picture_height: int) -> None:
        self._episode, self._font, self._width = episode, _font(), width
        action = episode.track("action")[:, :_MOST_CURVES]
        self.top = 2 * _LINE + 2 * _MARGIN
        self._floor = self.top + picture_height + _MARGIN + _CURVES
        names = episode.version.manifest.action.names[:_MOST_CURVES]
        across = max(1, width // round(2 * _MARGIN + max(self._font.getlength(name[:30]) for name in names)))
        height = self._floor + 2 * _MARGIN + _LINE * -(-len(names) // across)
        self._blank = Image.new("RGB", (width + 2 * _MARGIN, height), "white")
        draw = ImageDraw.Draw(self._blank)
        title = f"{episode.version.name}@{episode.version.id[:12]}, episode {episode.number} ({episode.split})"
        origin = Origins.of_version(episode.version).find(episode.number)
        recorded = f"; episode {origin.episode} of {origin.source.rstrip('/').rpartition('/')[2]}" if origin else ""
        draw.text((_MARGIN, _MARGIN), f"{title}, {episode.length:,} steps{recorded}", _INK, self._font)
        draw.rectangle((_MARGIN, self._floor - _CURVES, _MARGIN + width, self._floor), outline=_FAINT)
        low, spread = action.min(0), np.ptp(action, axis=0)
        levels = np.divide(action - low, spread, out=np.full(action.shape, 0.5), where=spread > 0)
        for place, name in enumerate(names):
            red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(place * 0.618 % 1, 0.85, 0.75))
            points = [(self._x(step), self._floor - 4 - y * (_CURVES - 8)) for step, y in enumerate(levels[:, place])]
            draw.line(points, (red, green, blue), 2)
            corner = (_MARGIN + place % across * (width // across), self._floor + _MARGIN + place // across * _LINE)
            draw.text(corner, name[:30], (red, green, blue), self._font)

    def _x(self, step: int) -> float:
        return _MARGIN + self._width * step / max(1, self._episode.length - 1)

    def draw(self, instruction: str, steps: Sequence[int]) -> Image.Image:
        """A fresh copy, with a line at each of these steps."""
        page = self._blank.copy()
        draw = ImageDraw.Draw(page)
        draw.text(
            (_MARGIN, _MARGIN + _LINE), " ".join(instruction.split())[:400] or "(no instruction)", _INK, self._font
        )
        for step in steps:
            draw.line((self._x(step), self._floor - _CURVES, self._x(step), self._floor), _INK)
        return page

    def paste(self, page: Image.Image, picture: Pixels | None, box: tuple[int, int, int, int], label: str) -> None:
        """`box` is left, top, width and height, within the room for pictures. The label takes a line more."""
        left, top = _MARGIN + box[0], self.top + box[1]
        if picture is not None:
            fitted = Image.fromarray(picture).resize((box[2] - 2, box[3] - 2), Image.Resampling.BILINEAR)
            page.paste(fitted, (left, top + _LINE))
        ImageDraw.Draw(page).text((left, top), label + ": no video" * (picture is None), _INK, self._font)


def _shaded(depth: Array) -> Pixels:
    """Red is near and blue far, on one scale for every step. Black is unknown."""
    hue = 170.0 * depth / (depth + _HALFWAY)
    channels = (hue, np.full(depth.shape, 220), 255 * (depth > 0))
    return np.asarray(Image.merge("HSV", [Image.fromarray(each.astype(np.uint8)) for each in channels]).convert("RGB"))


def drawn_fields(episode: Playback, steps: Sequence[int]) -> Iterator[list[Pixels | None]]:
    """Every field as RGB."""
    for arrays in episode.fields(steps, range(len(episode.version.manifest.fields))):
        yield [_shaded(array) if array is not None and array.ndim == 2 else array for array in arrays]


def contact_sheet(episode: Playback) -> Image.Image:
    cameras = [field.camera for field in episode.version.manifest.fields]
    side = 160
    steps = np.unique(np.linspace(0, episode.length - 1, _COLUMNS).round().astype(int)).tolist()
    heights = [min(max(round(side * camera.height / camera.width), 8), 4 * side) for camera in cameras]
    layout = _Page(episode, _COLUMNS * side, sum(heights) + _LINE * len(heights))
    page = layout.draw("  >  ".join(dict.fromkeys(episode.instructions())), steps)
    for column, (step, pictures) in enumerate(zip(steps, drawn_fields(episode, steps), strict=True)):
        for row, (camera, picture) in enumerate(zip(cameras, pictures, strict=True)):
            label = f"{episode.first_frame + step}" + f"  {camera.name}" * (column == 0)
            layout.paste(page, picture, (column * side, sum(heights[:row]) + _LINE * row, side, heights[row]), label)
    return page


def comparison_sheet(episode: Playback, steps: range, decoded: Mapping[Camera, Pixels]) -> Image.Image:
    """For each camera its frames at these steps, as far as the version has them, and below those the decoded ones."""
    side = 160
    shown = np.unique(np.linspace(0, len(steps) - 1, _COLUMNS).round().astype(int)).tolist()
    stored = [camera.name for camera in episode.version.manifest.cameras]
    frames = list(episode.pictures([steps[place] for place in shown]))
    rows: list[tuple[Camera, str, list[Pixels | None]]] = []
    for camera, video in decoded.items():
        if camera.name in stored:
            rows.append((camera, camera.name, [pictures[stored.index(camera.name)] for pictures in frames]))
        rows.append((camera, f"{camera.name}, decoded", [video[place] for place in shown]))
    heights = [min(max(round(side * camera.height / camera.width), 8), 4 * side) for camera, _, _ in rows]
    layout = _Page(episode, _COLUMNS * side, sum(heights) + _LINE * len(heights))
    page = layout.draw(episode.instructions()[steps[0]], [steps[place] for place in shown])
    for row, (_, name, pictures) in enumerate(rows):
        for column, (place, picture) in enumerate(zip(shown, pictures, strict=True)):
            label = f"{episode.first_frame + steps[place]}" + f"  {name}" * (column == 0)
            layout.paste(page, picture, (column * side, sum(heights[:row]) + _LINE * row, side, heights[row]), label)
    return page


def write_video(episode: Playback, path: Path) -> None:
    from roboshard.video_file import VideoFile

    cameras = [field.camera for field in episode.version.manifest.fields]
    side = 288
    widths = [min(max(round(side * camera.width / camera.height), 8), 4 * side) for camera in cameras]
    layout, said = _Page(episode, max(640, sum(widths)), (side + _LINE) * bool(cameras)), episode.instructions()
    with new_file(path) as draft, VideoFile(draft, episode.version.manifest.fps or 10, keyframes=30) as video:
        for step, pictures in enumerate(drawn_fields(episode, range(episode.length))):
            page = layout.draw(said[step], [step])
            for place, (camera, picture) in enumerate(zip(cameras, pictures, strict=True)):
                label = f"{episode.first_frame + step}  {camera.name}"
                layout.paste(page, picture, (sum(widths[:place]), 0, widths[place], side), label)
            video.add(centre(np.asarray(page), (page.height + 1 & ~1, page.width + 1 & ~1)))  # as most players need
