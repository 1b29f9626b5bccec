"""The picture that goes with an offline score."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from roboshard.atomic import new_file
from roboshard.train.deploy.offline import OfflineScore, Trace

_DIMENSIONS = 16  # that are drawn


def draw(score: OfflineScore, traces: list[Trace], path: Path) -> None:
    """At the top the error along the chunk. Below, a row for each dimension and a column for each episode."""
    names = [name for name, _ in score.by_dimension[:_DIMENSIONS]]
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 8}):
        figure = Figure(figsize=(2 + 4 * len(traces), 2.5 + 1.2 * len(names)), layout="constrained")
        top, below = figure.subfigures(2, 1, squeeze=False, height_ratios=(2.5, 1.2 * len(names)))[:, 0]
        along = top.subplots()
        along.plot([errors.policy for errors in score.by_step], ".-", color="C1", label="policy")
        along.plot([errors.still for errors in score.by_step], ".--", color="grey", label="staying still")
        along.set(xlabel="step of the chunk", ylabel="mean absolute error", ylim=(0, None))
        along.legend()
        below.suptitle("recorded actions in black, predicted chunks in orange")
        grid = below.subplots(len(names), len(traces), sharex="col", sharey="row", squeeze=False)
        for column, trace in enumerate(traces):
            grid[0, column].set_title(f"episode {trace.episode}")
            grid[-1, column].set_xlabel("step")
            for row, name in enumerate(names):
                grid[row, 0].set_ylabel(name[-24:])
                grid[row, column].plot(trace.recorded[:, row], color="black", linewidth=1)
                for steps, chunk in trace.chunks:
                    grid[row, column].plot(steps, chunk[:, row], ".-", color="C1", linewidth=1, markersize=2)
        with new_file(path) as draft:
            figure.savefig(draft, dpi=110)
