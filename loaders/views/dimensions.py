"""Lays out each dataset's state and action dimensions along the axis that all datasets share in a batch.

By default dimension i of every dataset goes to index i, except that a dataset which has another's dimension names in a
different order is reordered to match. With `state_slots=` or `action_slots=`, the user names what goes to each index
(each "slot"). `open_mixture` calls these steps. Everywhere here, `track` is "state" or "action".
"""

from dataclasses import replace

from roboshard.errors import ConfigError, suggest
from roboshard.loaders.options import Slots, ViewOptions
from roboshard.loaders.preprocessor import Preprocessor
from roboshard.loaders.views.view import RelativeDimensions, View

# For each index in the batch, the dataset's recorded dimension that goes there. Empty if no dimension moves.
DimensionOrder = tuple[int, ...]


def batch_width(track: str, views: list[View], options: ViewOptions) -> int:
    """Return the track's width in a batch: the requested one, else the number of slots, else the widest dataset's."""
    requested: int | None = getattr(options, f"{track}_dim")
    slot_count = _count_slots(track, options)
    if slot_count:
        if requested is not None and requested < slot_count:
            raise ConfigError(f"{track}_slots has {slot_count} slots, and {track}_dim is {requested}. Raise it.")
        return requested or slot_count

    widest_view = max(views, key=lambda view: view.vector(track).statistics.width)
    widest = widest_view.vector(track).statistics.width
    if requested is None:
        return widest
    if requested < widest and not options.truncate:
        raise ConfigError(
            f"The {track} of {widest_view.name} has {widest} dimensions, and {track}_dim is {requested}. "
            f"Raise it, or set truncate to true to drop the last {widest - requested}."
        )
    return requested


def truncate_to_width(track: str, views: list[View], width: int, options: ViewOptions) -> list[View]:
    """Drop each dataset's dimensions past `width`. With slots this does nothing, as they choose what is kept."""
    if _count_slots(track, options):
        return views
    return [view.with_vector(view.vector(track).truncated(width)) for view in views]


def _count_slots(track: str, options: ViewOptions) -> int:
    """Return 0 if there are no slots. The slots of saved preprocessors override those of the options."""
    holder = options.preprocessors[0] if options.preprocessors else options
    return len(getattr(holder, f"{track}_slots") or ())


def orders_by_name(track: str, views: list[View]) -> list[DimensionOrder]:
    """For each dataset, find the order that lines its dimension names up with those of an earlier dataset."""
    orders = []
    earlier_names: list[list[str]] = []  # of each earlier dataset, as it lies in the batch
    for view in views:
        names = view.vector(track).statistics.names
        order: DimensionOrder = ()
        for target_names in earlier_names:
            order = _order_to_match(names, target_names)
            if order:
                break
        orders.append(order)
        earlier_names.append([names[index] for index in order] if order else names)
    return orders


def _order_to_match(names: list[str], target_names: list[str]) -> DimensionOrder:
    """Return the order that moves the names which both lists have to their indices in `target_names`.

    The order is empty unless those names only trade indices among themselves. So "x y grip" is reordered to match
    "y x jaw", but "x y" is not shifted to match "w x y".
    """
    shared_names = [name for name in names if names.count(name) == 1 and target_names.count(name) == 1]
    source_of_target = {target_names.index(name): names.index(name) for name in shared_names}
    is_permutation = set(source_of_target.keys()) == set(source_of_target.values())
    moves_any = any(source != target for target, source in source_of_target.items())
    if not is_permutation or not moves_any:
        return ()
    return tuple(source_of_target.get(index, index) for index in range(len(names)))


def apply_order(track: str, view: View, order: DimensionOrder) -> View:
    """Reorder a view's dimensions. The order was found before truncation, so it may be longer than the view is wide."""
    if not order:
        return view
    width = view.vector(track).statistics.width
    kept_order = order[:width]
    if any(index >= width for index in kept_order):
        raise ConfigError(
            f"{view.name} has the {track}'s dimensions in another order, so truncating would keep others. "
            f"Raise {track}_dim, or choose them with {track}_slots or {track}_adapter."
        )
    return view.reordered(track, kept_order)


def apply_slots(track: str, views: list[View], slots: Slots, truncate: bool) -> list[View]:
    """Put each dataset's dimensions into the slots that name them. With `truncate`, those with no slot are dropped."""
    _check_names_exist(track, views, slots)
    return [_apply_slots_to_view(track, view, slots, truncate) for view in views]


def _check_names_exist(track: str, views: list[View], slots: Slots) -> None:
    """A name that is meant for any dataset must be a dimension of at least one."""
    known_names = dict.fromkeys(name for view in views for name in view.vector(track).statistics.names)
    for candidates in slots.values():
        for name in candidates.common or ():
            if name not in known_names:
                raise ConfigError(f"{track}_slots: there is no dimension {name!r}. {suggest(name, known_names)}")


def _apply_slots_to_view(track: str, view: View, slots: Slots, truncate: bool) -> View:
    slot_of_dimension = _assign_slots(track, view, slots)
    kept = tuple(sorted(slot_of_dimension))
    names = view.vector(track).statistics.names
    left_out = [name for index, name in enumerate(names) if index not in slot_of_dimension]
    if left_out:
        problem = f"{track}_slots has no slot for {view.name}'s {', '.join(left_out)}"
        if not kept:
            raise ConfigError(f"{problem}. Give each a slot.")
        if not truncate:
            raise ConfigError(f"{problem}. Give each a slot, or set truncate to true to drop them.")
        view = view.reordered(track, kept)
    batch_indices = tuple(slot_of_dimension[index] for index in kept)
    return view.with_vector(replace(view.vector(track), batch_indices=batch_indices))


def _assign_slots(track: str, view: View, slots: Slots) -> dict[int, int]:
    """Return `{index of a dataset's dimension: its slot}`. A slot takes the first of its names that the dataset has."""
    option = f"{track}_slots"
    names = view.vector(track).statistics.names
    slot_of_dimension: dict[int, int] = {}
    for slot, (slot_name, candidates) in enumerate(slots.items()):
        candidate_names = view.option_value(candidates) or ()
        matches = [name for name in candidate_names if name in names]
        if not matches:
            # The slot stays empty, unless the names were given for this very dataset.
            if candidate_names and candidates.common is None:
                raise ConfigError(
                    f"{option}: {view.name} has no dimension {candidate_names[0]!r} for the slot {slot_name!r}. "
                    f"{suggest(candidate_names[0], names)}"
                )
            continue
        name = matches[0]
        if names.count(name) > 1:
            raise ConfigError(f"{option}: {view.name} has {names.count(name)} dimensions that are named {name!r}.")
        if names.index(name) in slot_of_dimension:
            raise ConfigError(f"{option} puts {view.name}'s {name!r} into two slots.")
        slot_of_dimension[names.index(name)] = slot
    return slot_of_dimension


def apply_saved_layout(view: View, saved: Preprocessor) -> View:
    """Take the statistics, order, slots and relative dimensions from a saved Preprocessor, without working them out.

    A resumed training run then sees the numbers that it began with, even if this release would choose others.
    """
    state = replace(view.state, statistics=saved.state, order=saved.state_order, batch_indices=saved.state_places)
    action = replace(view.action, statistics=saved.action, order=saved.action_order, batch_indices=saved.action_places)
    for vector in (state, action):
        if vector.order:
            view = view.reordered(vector.track, vector.order)  # only to renumber `view.mirrored`, which is not saved
    relative = RelativeDimensions(
        action=[action_index for action_index, _ in saved.relative],
        state=[state_index for _, state_index in saved.relative],
    )
    return replace(view, state=state, action=action, relative=relative)
