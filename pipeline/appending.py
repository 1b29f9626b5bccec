"""Adding episodes to a version without reading or writing any of its shards."""

import hashlib
import json
import tempfile
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from roboshard.config.settings import flag
from roboshard.errors import ConfigError, DamagedError
from roboshard.format.manifest import Manifest, canonical_json
from roboshard.pipeline.cameras import is_called, renamed
from roboshard.pipeline.context import Context
from roboshard.pipeline.destination import Destination, TableWriter, leaked, refuse_leak
from roboshard.pipeline.gather.matching import camera_mismatch, is_same_rate
from roboshard.pipeline.joining import join
from roboshard.pipeline.plan.planner import Plan
from roboshard.pipeline.recipe import Recipe
from roboshard.pipeline.schema import Schema, instruction_column
from roboshard.pipeline.sources import Description
from roboshard.pipeline.sources.base import TRACKS
from roboshard.store import Store, damage, recipes
from roboshard.store.episode_ranges import Ranges
from roboshard.store.marks import Marks
from roboshard.store.storage import LocalStorage, Storage
from roboshard.store.version import Version


class Append(Destination):
    """A version that has the episodes of `base`, and then the build's."""

    def __init__(self, store: Store, tag: str, base: Version) -> None:
        super().__init__(store, tag, pinned=base)
        self._tag: str = tag
        self.base: Version = base
        self._earlier_result: Version | None = None  # if this very append has run before

    def choose_columns(self, recipe: Recipe, source: Description, location: str) -> Recipe:
        """Those of the base, where the recipe names none and the source has them."""
        manifest = self.base.manifest
        cameras = renamed(source, recipe.rename_camera).cameras
        wanted = [camera.name for camera in manifest.cameras]
        if list(recipe.cameras or ()) == wanted and not all(
            any(is_called(c, name) for c in cameras) for name in wanted
        ):
            raise camera_mismatch((str(self.base), wanted), (location, [camera.name for camera in cameras]))
        # A version that was built from another records its tracks as the columns, and not the recording's.
        is_derived = manifest.is_derived and not source.format.endswith(" shards")
        recorded = self._recording_flags if is_derived else manifest.recipe
        extra = tuple(name for name in manifest.tracks if name in source.columns and name not in TRACKS)
        inherited: dict[str, Any] = {"extra": recipe.extra or extra}
        for track in ("state", "action"):
            columns = tuple(recorded.get(track, ()))
            is_there = track in recorded and set(columns) <= source.columns.keys()
            if is_there and not recipe.preset and getattr(recipe, track) is None:
                inherited[track] = columns
        said = recorded.get("instruction")
        if not (recipe.instruction or recipe.preset) and said and said != source.instruction:
            inherited["instruction"] = said if instruction_column(said, source) else None
        return replace(recipe, **inherited)

    @cached_property
    def _recording_flags(self) -> dict[str, Any]:
        return recipes.to_imitate(self.base)

    def check_plan(self, context: Context, plan: Plan) -> None:
        """If the base is what this append gave when it last ran, the version before it becomes the base."""
        own_store = Store(self.base.storage)
        before = _appended_to(self.base, plan)
        if before and before in own_store.ids():
            self._earlier_result = self.base
            self.base = own_store.open(before)
        _check_fit(self.base, self.storage, context.schema, context.recipe, plan)
        # Refuse before any shard is written if the tag could not be moved afterwards.
        tagged = self.store.tagged(self._tag)
        if tagged and tagged != self.base.id and _appended_to(self.store.open(tagged), plan) != self.base.id:
            raise self.store.tag_is_elsewhere(self._tag, self.base.id)

    def check_marks(self, context: Context, plan: Plan, marks: Marks) -> None:
        old = marks.on(self.base).leaked(self.base.numbers("train"))
        both = Ranges.joining(old.spans + leaked(context, plan, marks).spans)
        refuse_leak(both, self.storage, "Append to a version that holds them out")

    def begin(self) -> None:
        """The base must be whole, and under the lease it stays so."""
        super().begin()
        base = self.base
        lost = [*self.store.lost_files(base), *(damage.marked(self.storage) & base.files().keys())]
        if lost or not self.storage.stat(f"versions/{base.id}.json"):
            found = f"{self.storage.url(lost[0])} is missing or damaged" if lost else "it was removed"
            raise DamagedError(f"Cannot append to {base}: {found}. Run that version's own build again first.")

    def manifest(self, write_tables: TableWriter) -> Manifest:
        with tempfile.TemporaryDirectory() as folder:
            scratch = LocalStorage(folder)
            joined = join(self.base, Version(scratch, "", write_tables(scratch)))
        if self._earlier_result and hashlib.sha256(joined.to_bytes()).hexdigest() != self._earlier_result.id:
            found = f"{self._earlier_result} has other episodes with these numbers"
            raise ConfigError(f"{found}. To replace them, append to the one before, with a new --tag.")
        return joined

    def move_tag(self, id: str) -> None:
        self.store.advance_tag(self._tag, self.base.id, id)


def _appended_to(version: Version, plan: Plan) -> str | None:
    """If these very episodes were the last to be appended to `version`, the id of the version that they joined."""
    last = (version.manifest.recipe.get("appended") or [{}])[-1]
    numbers = np.array([*plan.episodes])
    numbers = numbers[~np.isin(numbers, [exclusion.episode for exclusion in version.manifest.exclusions])]
    return str(last["to"]) if last.get("episodes") == str(Ranges.of(numbers)) else None


def _check_fit(base: Version, storage: Storage, schema: Schema, recipe: Recipe, plan: Plan) -> None:
    old, new = base.manifest, plan.format
    if base.storage.location != storage.location:
        raise ConfigError(f"--append-to must name a version of {storage.location}. `roboshard copy` puts it there.")
    _check_layer(base, schema, recipe)
    ours = json.loads(canonical_json([transform.record() for transform in schema.transforms]))
    theirs, ours = ([each for each in side if each["name"] != "poses"] for side in (old.recipe["transforms"], ours))
    if ours != theirs and not (recipe.preset or recipe.where):
        found = f"That version's transforms and filters are {theirs}, and these would be {ours}"
        raise ConfigError(f"{found}. Say which are meant, with --preset (or --preset none) and --where.")
    pairs: dict[str, tuple[Any, Any]] = {
        "fps": (old.fps, old.fps if not old.fps or is_same_rate(old.fps, schema.fps) else schema.fps),
        "cameras": tuple([(c.name, c.height, c.width) for c in side.cameras] for side in (old, new)),
        "--depth": tuple([(c.name, c.height, c.width) for c in side.depth] for side in (old, new)),
        "--normalize": (old.action.method, new.action.method),
        **{f"--{key}": (getattr(old, key), getattr(new, key)) for key in ("resize", "codec", "chunk")},
        "--jpeg-quality": (old.jpeg.jpeg_quality, new.jpeg.jpeg_quality),
        "--jpeg-chroma": (old.jpeg.jpeg_chroma, new.jpeg.jpeg_chroma),
    }
    keys = {camera.key for camera in old.cameras} & {camera.key for camera in new.cameras}
    for option, key in (("channel_order", "bgr"), ("row_order", "upside_down")):
        before, now = (keys.intersection(listed) for listed in (old.recipe.get(key, ()), getattr(new, key)))
        if before != now and not getattr(recipe, option):
            raise ConfigError(
                f"That version has {min(before ^ now)} in another order. Say with {flag(option)} how these are."
            )
    for name, (theirs, ours) in pairs.items():
        if theirs != ours:
            raise ConfigError(f"The new episodes have {name} {ours}, and the version that they join has {theirs}.")
    taken = dict(base.episodes[["uid", "number"]].tolist())
    if moved := [n for n, e in plan.episodes.items() if taken.get(e.source.uid.encode(), n) != n]:
        found = f"Episode {moved[0]} is in that version under another number, so the source's numbers have shifted"
        raise ConfigError(f"{found}. Build all of it, with --stats-from, or if it is a new recording pass --renumber.")
    if (first := min(plan.episodes)) <= (last := int(base.episodes["number"][-1])):
        found = f"Episodes keep their numbers, and episode {first} does not come after that version's last, {last}"
        remedy = f"If the source is a new recording, pass --renumber; if it has grown, --episodes {last + 1}:"
        raise ConfigError(f"{found}. {remedy}")


def _check_layer(base: Version, schema: Schema, recipe: Recipe) -> None:
    """The new episodes' latents must be made as the old ones' were."""
    layer = next(iter(base.manifest.layers.values()), None)
    if recipe.latents and not layer:
        raise ConfigError(f"{base} has no latents, so its episodes would lack them. Build from it, with --latents.")
    theirs = Recipe.parse(recipes.layer_flags(base.manifest) | {"vae": recipe.vae, "text_encoder": recipe.text_encoder})
    for key in recipes.LAYER_FLAGS:
        if getattr(theirs, key) != getattr(recipe, key):
            found = f"{flag(key)} is {getattr(recipe, key)} here, and {getattr(theirs, key)} in the latents of {base}"
            raise ConfigError(f"{found}. Leave it out.")
    if layer and (layer.pose_method or "") != schema.pose_method:
        raise ConfigError(f"The poses of {base} are {layer.pose_method}, and these would be {schema.pose_method}.")
