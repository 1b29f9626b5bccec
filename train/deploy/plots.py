"""Draws the figure of `roboshard eval --data`, from the errors and the predictions that `offline.py` computes."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure, SubFigure

from roboshard.atomic import new_file
from roboshard.train.deploy.offline import EpisodeTrace, OfflineScore

_MAX_DIMENSIONS = 16
_MAX_LABEL_LENGTH = 24  # A longer name of a dimension is cut at the front, since names tend to differ at the end.

# Sizes in inches.
_MARGIN_WIDTH = 2
_COLUMN_WIDTH = 4
_ERROR_PLOT_HEIGHT = 2.5
_ROW_HEIGHT = 1.2


def draw(score: OfflineScore, traces: list[EpisodeTrace], path: Path) -> None:
    """Save a figure with the error at each step of the chunk, above a grid of recorded and predicted actions.

    Args:
        score: The errors.
        traces: The episodes to draw, one in each column of the grid. Each row is one dimension of the action.
        path: The file to write, whose suffix decides the format.
    """
    dimension_names = [name for name, _ in score.by_dimension[:_MAX_DIMENSIONS]]
    grid_height = _ROW_HEIGHT * len(dimension_names)
    size = (_MARGIN_WIDTH + _COLUMN_WIDTH * len(traces), _ERROR_PLOT_HEIGHT + grid_height)
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 8}):  # A name may contain a dollar sign.
        figure = Figure(figsize=size, layout="constrained")
        top, bottom = figure.subfigures(2, 1, squeeze=False, height_ratios=(_ERROR_PLOT_HEIGHT, grid_height))[:, 0]
        _draw_errors(top, score)
        _draw_traces(bottom, traces, dimension_names)
        with new_file(path) as draft:
            figure.savefig(draft, dpi=110)


def _draw_errors(figure: SubFigure, score: OfflineScore) -> None:
    axes = figure.subplots()
    axes.plot([errors.policy for errors in score.by_step], ".-", color="C1", label="policy")
    axes.plot([errors.still for errors in score.by_step], ".--", color="grey", label="staying still")
    axes.set(xlabel="step of the chunk", ylabel="mean absolute error", ylim=(0, None))
    axes.legend()


def _draw_traces(figure: SubFigure, traces: list[EpisodeTrace], dimension_names: list[str]) -> None:
    figure.suptitle("recorded actions in black, predicted chunks in orange")
    grid = figure.subplots(len(dimension_names), len(traces), sharex="col", sharey="row", squeeze=False)
    for column, trace in enumerate(traces):
        grid[0, column].set_title(f"episode {trace.episode}")
        grid[-1, column].set_xlabel("step")
        for dimension, name in enumerate(dimension_names):
            grid[dimension, 0].set_ylabel(name[-_MAX_LABEL_LENGTH:])
            axes = grid[dimension, column]
            axes.plot(trace.recorded[:, dimension], color="black", linewidth=1)
            for chunk in trace.chunks:
                axes.plot(chunk.steps, chunk.actions[:, dimension], ".-", color="C1", linewidth=1, markersize=2)
