"""Sharing requests out among helpers, in groups that each plans together."""

from collections import deque
from collections.abc import Callable, Iterable
from itertools import islice
from typing import TypeVar

from loaders.assemble import Request
from loaders.link import Link
from loaders.mixture import Mixture

Label = TypeVar("Label")


class Dealer:
    def __init__(self, links: list[Link], mixture: Mixture, batch_size: int) -> None:
        self._links = links
        # Enough samples to hide what a plan costs, and few enough to keep it small.
        samples = min(1024 // (1 + mixture.history), (1 << 20) // (mixture.views[0].chunk * mixture.action_dim))
        self._most = max(1, samples // batch_size)
        # Batches in the next plan. A first plan is for one, which then waits for no other's pages of a cold index.
        self._size = 1
        self._helpers = len(links)

    def begin(
        self, requests: Iterable[tuple[Label, Request]]
    ) -> Callable[[bool], tuple[Label, Link, list[Request]] | None]:
        """A function that gives the next request's label, its helper, and the group that it begins, if it begins one.

        The helpers take turns, unless the function is told that one is to work alone.
        """
        waiting = iter(requests)
        taken: deque[tuple[Label, Request]] = deque()
        turns: deque[tuple[Link, list[Request]]] = deque()  # of the first of those

        def deal(alone: bool) -> tuple[Label, Link, list[Request]] | None:
            if self._helpers != (helpers := 1 if alone else len(self._links)):
                # The rest of each plan is lost, so start small, in case the caller keeps changing its pace.
                self._helpers, self._size = helpers, 1
                turns.clear()
            if not turns:
                count = self._size * helpers
                self._size = min(2 * self._size, self._most)
                taken.extend(islice(waiting, max(0, count - len(taken))))
                group = [request for _, request in islice(taken, count)]
                for turn in range(len(group)):
                    turns.append((self._links[turn % helpers], group[turn::helpers] if turn < helpers else []))
            return (taken.popleft()[0], *turns.popleft()) if turns else None

        return deal
