"""The settings that determine a loader's order of samples, and how they are saved and checked on resuming.

`ShardLoader.state_dict()` is these settings, plus an epoch and a position.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from roboshard.config.settings import integer
from roboshard.errors import ConfigError
from roboshard.loaders.sampling.episode_weights import WeightedEpisodes
from roboshard.loaders.sampling.interleaved import InterleavedOrder
from roboshard.loaders.sampling.order import GlobalOrder
from roboshard.loaders.sampling.permutation import derive_key

MAX_RUN_LENGTH = 4096
MAX_LANES = 2**31

# A state is written in the oldest format that can hold it, so that older releases can still load it.
_GLOBAL_FORMAT = 1
_INTERLEAVED_FORMAT = 2  # adds the keys `order` and `lanes`
_NEWEST_FORMAT = _INTERLEAVED_FORMAT


@dataclass(frozen=True)
class OrderInputs:
    """All that the order of samples depends on. The fields' names are the keys of a saved state.

    Attributes:
        ids: Each dataset's version id.
        weights: Each dataset's fraction of the samples. They sum to 1.
        split: "train", "val" or "all".
        layer: The layer of latents that is loaded, if any. It decides which steps are samples.
        shuffle: Whether the samples are shuffled.
        seed: The user's seed.
        samples_per_epoch: The user's value, or None for the datasets' summed sizes.
        selection: A digest of which steps are samples, and of the episodes' weights.
        order: "global" or "interleaved".
        run_length: The number of consecutive samples that are shuffled as a whole.
        lanes: The number of runs that the interleaved order takes samples from in turn. None in the global order.
    """

    ids: list[str]
    weights: list[float]
    split: str
    layer: str | None
    shuffle: bool
    seed: int
    samples_per_epoch: int | None
    selection: str
    order: str
    run_length: int
    lanes: int | None

    @property
    def key(self) -> int:
        """The key that seeds the shuffle and the augmentation."""
        return derive_key(self.ids, self.weights, self.seed)

    def make_order(
        self, sizes: tuple[int, ...], quotas: tuple[int, ...], weighted_episodes: tuple[WeightedEpisodes | None, ...]
    ) -> GlobalOrder | InterleavedOrder:
        """Build the order that these settings describe.

        Args:
            sizes: The number of samples in each dataset.
            quotas: The number of samples that an epoch draws from each.
            weighted_episodes: For each dataset, how to draw from its episodes, or None if they have no weights.
        """
        # With weighted episodes it is an epoch's draws that are shuffled, and they are mapped to samples afterwards.
        shuffled_sizes = tuple(
            quota if weighted else size for size, quota, weighted in zip(sizes, quotas, weighted_episodes, strict=True)
        )
        global_order = GlobalOrder(
            sizes=shuffled_sizes,
            quotas=quotas,
            key=self.key if self.shuffle else None,
            run_length=self.run_length,
            align_runs=self.lanes is not None,
            weighted_episodes=weighted_episodes,
        )
        return global_order if self.lanes is None else InterleavedOrder(global_order, self.lanes)

    def to_state(self) -> dict[str, Any]:
        """Return the settings as plain JSON, with the number of their format."""
        state = asdict(self)
        if self.order == "interleaved":
            return {"format": _INTERLEAVED_FORMAT, **state}
        del state["order"]
        del state["lanes"]
        return {"format": _GLOBAL_FORMAT, **state}

    def resumed_from(self, state: Mapping[str, Any], defaulted: set[str]) -> "OrderInputs":
        """Check a saved state against these settings, and return the settings with which to continue it.

        Args:
            state: From `ShardLoader.state_dict()`.
            defaulted: Those of "run_length" and "lanes" that the user did not set. They are taken from the state.

        Raises:
            ConfigError: It is not a loader's state, its format is too new, or any other setting differs.
        """
        if not isinstance(state, Mapping) or not isinstance(state.get("format"), int):
            raise ConfigError("This is not the state of a ShardLoader.")
        if state["format"] > _NEWEST_FORMAT:
            raise ConfigError(
                f"The state has format {state['format']}, and this roboshard reads up to {_NEWEST_FORMAT}."
            )

        saved = {"order": "global", **state}
        for name, value in asdict(self).items():
            if name not in defaulted and saved.get(name) != value:
                message = f"The state was saved with {name} {saved.get(name)}, and this loader has {value}."
                if name == "selection":
                    message += " Other episodes or steps are selected, or they have other weights."
                raise ConfigError(message)

        limits = {"run_length": MAX_RUN_LENGTH, "lanes": MAX_LANES}
        from_state: dict[str, Any] = {}
        for name in defaulted:
            from_state[name] = integer(1, limits[name])(f"The state's {name}", saved.get(name))
        return replace(self, **from_state)
