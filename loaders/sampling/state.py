"""What fixes a loader's order. With a position it is the loader's saved state."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from roboshard.config.settings import integer
from roboshard.errors import ConfigError
from roboshard.loaders.sampling.interleaved import InterleavedOrder
from roboshard.loaders.sampling.order import Order
from roboshard.loaders.sampling.permutation import derive_key
from roboshard.loaders.sampling.shares import EpisodeShares

STATE_FORMAT = 2  # a state of the global order has format 1, since it needs nothing newer
MAX_RUN_LENGTH = 4096
MAX_LANES = 2**31


@dataclass(frozen=True)
class OrderInputs:
    ids: list[str]
    weights: list[float]
    split: str
    layer: str | None
    shuffle: bool
    seed: int
    samples_per_epoch: int | None
    selection: str  # a digest of which steps are samples
    order: str
    run_length: int
    lanes: int | None

    @property
    def key(self) -> int:
        return derive_key(self.ids, self.weights, self.seed)

    def make_order(
        self, sizes: tuple[int, ...], quotas: tuple[int, ...], shares: tuple[EpisodeShares | None, ...] = ()
    ) -> Order | InterleavedOrder:
        """`sizes` are the datasets' samples, `quotas` how many of each an epoch takes, and `shares` from where."""
        sizes = tuple(quotas[at] if shares and shares[at] else size for at, size in enumerate(sizes))
        key = self.key if self.shuffle else None
        if self.lanes is None:
            return Order(sizes, quotas, key, self.run_length, shares=shares)
        return InterleavedOrder(Order(sizes, quotas, key, self.run_length, aligned=True, shares=shares), self.lanes)

    def to_state(self) -> dict[str, Any]:
        state = asdict(self)
        if self.order == "interleaved":
            return {"format": STATE_FORMAT, **state}
        del state["order"], state["lanes"]
        return {"format": 1, **state}

    def resumed(self, state: Mapping[str, Any], defaulted: set[str]) -> "OrderInputs":
        """These inputs, with a state's values for those that were `defaulted`. Raises if any other differs."""
        if not isinstance(state, Mapping) or not isinstance(state.get("format"), int):
            raise ConfigError("This is not the state of a ShardLoader.")
        if state["format"] > STATE_FORMAT:
            raise ConfigError(f"The state has format {state['format']}, and this roboshard reads up to {STATE_FORMAT}.")
        saved = {"order": "global", **state}
        for name, value in asdict(self).items():
            if name not in defaulted and saved.get(name) != value:
                found = f"The state was saved with {name} {saved.get(name)}, and this loader has {value}."
                raise ConfigError(
                    found
                    + (
                        " Other episodes or steps are selected, or they have other weights."
                        if name == "selection"
                        else ""
                    )
                )
        limits = {"run_length": MAX_RUN_LENGTH, "lanes": MAX_LANES}
        taken: dict[str, Any] = {
            name: integer(1, limits[name])(f"The state's {name}", saved.get(name)) for name in defaulted
        }
        return replace(self, **taken)
