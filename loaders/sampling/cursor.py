"""Tracks a loader's epoch and position, and decides where each `for` loop over the loader starts.

A position counts the samples of an epoch that all ranks together have been given. The rules are:

- A loop starts the next epoch if an earlier loop has started the current one, even if that one ended with `break`.
- After an error, the next loop continues at the batch that failed.
- After a state is restored, the next loop continues at its position, or starts the next epoch if no step is left.
- A peek costs no samples. A peek is the first loop over a new or restored loader, if it takes just one batch, as
  `next(iter(loader))` does. One rank can therefore peek without falling out of step with the others.
"""

from typing import NamedTuple

from roboshard.config.settings import integer
from roboshard.loaders.sampling.schedule import Schedule


class _Bookmark(NamedTuple):
    """The cursor's state before a loop that may turn out to be a peek."""

    epoch: int
    position: int
    epoch_was_set: bool


class EpochCursor:
    """Where a loader is in its sequence of epochs.

    Attributes:
        epoch: The epoch that `position` is in.
        position: The position after the latest batch that was handed over.
        generation: Changes whenever the cursor is moved or the loader is closed. A running loop that sees it change has
            been superseded, and must stop.
    """

    def __init__(self) -> None:
        self.epoch = 0
        self.position = 0
        self.generation = 0
        self._loop_has_started = False  # on this epoch
        self._epoch_was_set = False  # by `set_epoch`
        self._next_loop_may_peek = True
        self._loop_start: _Bookmark | None = None  # set until the first batch of a loop that may be a peek
        self._peek_start: _Bookmark | None = None  # set from that batch until the loop asks for a second one

    def current_epoch(self, schedule: Schedule) -> int:
        """Return the epoch that is in progress, or else the one that the next loop will give."""
        if self._loop_has_started or self._epoch_was_set:
            return self.epoch
        has_steps_left = schedule.step_count(self.position) > 0
        return self.epoch if has_steps_left else self.epoch + 1

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop give this epoch. If the cursor is waiting in that epoch, it keeps its position."""
        self._undo_peek()
        if self._loop_has_started or epoch != self.epoch:
            self._seek(integer(0)("epoch", epoch), position=0)
        self._epoch_was_set = True

    def restore(self, epoch: int, position: int) -> None:
        """Move to the epoch and position of a saved state."""
        self._seek(epoch, position)
        self._next_loop_may_peek = True

    def start_loop(self, schedule: Schedule) -> None:
        """Move to where a new loop starts, which supersedes any earlier loop."""
        self._undo_peek()
        self._loop_start = None
        if self._next_loop_may_peek:
            self._loop_start = _Bookmark(self.epoch, self.position, self._epoch_was_set)
        self._next_loop_may_peek = False

        if self._loop_has_started or self.current_epoch(schedule) > self.epoch:
            self._seek(self.epoch + 1, position=0)
        else:
            self._seek(self.epoch, self.position)
        self._loop_has_started = True

    def batch_delivered(self, position: int) -> None:
        """Record that the loop is handing over a batch whose step ends at `position`."""
        self.position = position
        self._peek_start = self._loop_start
        self._loop_start = None

    def loop_continued(self) -> None:
        """Record that the loop has asked for another batch, and so is not a peek."""
        self._peek_start = None

    def loop_failed(self) -> None:
        """Make the next loop continue at the batch that failed."""
        self._loop_has_started = False

    def loop_finished(self) -> None:
        """Move to the start of the next epoch."""
        self._seek(self.epoch + 1, position=0)

    def supersede_loop(self) -> None:
        """Make a running loop stop at its next batch."""
        self.generation += 1

    def _seek(self, epoch: int, position: int) -> None:
        self.epoch = epoch
        self.position = position
        self._loop_has_started = False
        self._epoch_was_set = False
        self._peek_start = None
        self.supersede_loop()

    def _undo_peek(self) -> None:
        bookmark = self._peek_start
        if bookmark is not None:
            self._seek(bookmark.epoch, bookmark.position)
            self._epoch_was_set = bookmark.epoch_was_set
