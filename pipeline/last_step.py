"""Detecting and dropping a last step whose action is only a filler.

RLDS leaves the action of an episode's last step undefined, and many writers put zeros or NaN there. A policy must not
learn from that action, so the build drops the step when it first reads the episode.
"""

import numpy as np

from roboshard.pipeline.presets.transforms import Columns
from roboshard.pipeline.recipe import Names

# With at least this many dimensions, a real action does not suddenly have the same value in all of them.
_MIN_WIDTH_FOR_ANY_FILLER = 3


def has_filler_action(columns: Columns, action_columns: Names) -> bool:
    """Return whether the last step's action looks like a filler.

    It does if it is not finite, or if it has one value in every dimension and the action before it has not. In an
    action of one or two dimensions that happens by chance, so there it must be all zeros, and the only such action.
    """
    arrays = [columns[name] for name in action_columns if columns[name].dtype != object]
    if not arrays or len(arrays[0]) < 2:
        return False
    actions = np.concatenate(arrays, axis=1)
    if not np.isfinite(actions[-1]).all():
        return True
    filler = actions[-1, 0]
    is_all_filler = (actions == filler).all(axis=1)  # for each step
    if not is_all_filler[-1]:
        return False
    if actions.shape[1] >= _MIN_WIDTH_FOR_ANY_FILLER:
        return not is_all_filler[-2]
    return bool(filler == 0 and not is_all_filler[:-1].any())


def make_last_action_finite(columns: Columns, action_columns: Names) -> Columns:
    """Replace a last action that is not finite with the one before it.

    A preset's transforms see the whole episode before its last step is dropped, and one NaN would spoil their result.
    """
    repaired = dict(columns)
    for name in action_columns:
        values = columns[name]
        if values.dtype != object and not np.isfinite(values[-1]).all():
            repaired[name] = np.concatenate([values[:-1], values[-2:-1]])
    return repaired


def drop_last_step(columns: Columns, reward_columns: Names) -> Columns:
    """Drop the last step. Its reward, which is often the episode's only one, is added to the step that earned it."""
    shorter = {name: values[:-1] for name, values in columns.items()}
    for name in reward_columns:
        shorter[name] = shorter[name].copy()
        shorter[name][-1] += np.nan_to_num(columns[name][-1])
    return shorter
