"""Converts a batch from roboshard's keys to LeRobot's. The loader and the robot's `Preprocessor` both use it."""

from collections.abc import Collection, Sequence
from typing import Any

# From roboshard's key to LeRobot's. A later entry overwrites an earlier one, so a window replaces the chunk.
_RENAMED = {
    "action_chunk": "action",
    "action_window": "action",
    "action_window_is_pad": "action_is_pad",
    "instruction": "task",
}


def camera_key(name: str) -> str:
    """Return LeRobot's batch key for a camera: "wrist" gives "observation.images.wrist"."""
    return name if name.startswith("observation.") else f"observation.images.{name}"


def with_lerobot_keys(
    batch: dict[str, Any], cameras: Collection[str], xp: Any, pictures: Sequence[Any] | None = None
) -> dict[str, Any]:
    """Give a batch LeRobot's keys, in place.

    Each camera gets its own key, with float32 pictures (B, 3, H, W) from 0 to 1. If the pictures or the state have a
    window or a history, their key gets a time axis after B, and a mask `<key>_is_pad`.

    Args:
        batch: A batch with roboshard's keys.
        cameras: The names along its camera axis.
        xp: The module of its arrays, numpy or torch.
        pictures: Each camera's float pictures, if they have been made already.

    Returns:
        The same dict.
    """
    image_pieces, image_is_pad = _pop_time_axis(batch, "image", xp)
    state_pieces, state_is_pad = _pop_time_axis(batch, "state", xp)
    batch.pop("history_is_pad", None)
    if pictures is None:
        image = _join_in_time(image_pieces, xp)
        pictures = [xp.asarray(image[..., camera, :, :, :], dtype=xp.float32) / 255 for camera in range(len(cameras))]

    _set_observation(batch, "observation.state", _join_in_time(state_pieces, xp), state_is_pad)
    for name, camera_pictures in zip(cameras, pictures, strict=True):
        _set_observation(batch, camera_key(name), camera_pictures, image_is_pad)

    for key, lerobot_key in _RENAMED.items():
        if key in batch:
            batch[lerobot_key] = batch.pop(key)
    return batch


def _pop_time_axis(batch: dict[str, Any], key: str, xp: Any) -> tuple[list[Any], Any]:
    """Remove "image" or "state" from a batch, with its window or history.

    Returns the pieces of its time axis, which are the window, or the history and then the current step, and their mask
    of padding (B, steps). With neither, the only piece is the current step with no time axis, and the mask is None.
    """
    current = batch.pop(key)
    if f"{key}_window" in batch:
        return [batch.pop(f"{key}_window")], batch.pop(f"{key}_window_is_pad")
    if f"{key}_history" in batch:
        history_is_pad = batch["history_is_pad"]
        current_is_pad = xp.zeros_like(history_is_pad[:, :1])
        is_pad = xp.concatenate([history_is_pad, current_is_pad], axis=1)
        return [batch.pop(f"{key}_history"), current[:, None]], is_pad
    return [current], None


def _join_in_time(pieces: list[Any], xp: Any) -> Any:
    return xp.concatenate(pieces, axis=1) if len(pieces) > 1 else pieces[0]


def _set_observation(batch: dict[str, Any], key: str, values: Any, is_pad: Any) -> None:
    batch[key] = values
    if is_pad is not None:
        batch[f"{key}_is_pad"] = is_pad
