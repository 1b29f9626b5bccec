"""--append-to: publishing a version that has the episodes of an existing version, the base, and then the build's.

The base's shards are neither read nor written: the new version lists them as they are. So the new episodes must be
stored in just the same way, and most of this module checks that they will be. Running the same append twice gives the
same version.
"""

import hashlib
import json
import tempfile
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from roboshard.config.settings import flag
from roboshard.errors import ConfigError, DamagedError
from roboshard.format.manifest import Camera, Manifest, canonical_json
from roboshard.pipeline.cameras import is_called, rename_cameras
from roboshard.pipeline.concatenate import concatenate_versions
from roboshard.pipeline.context import Context
from roboshard.pipeline.destination import Destination, TableWriter, leaked_episodes, refuse_leak
from roboshard.pipeline.gather.matching import camera_mismatch_error
from roboshard.pipeline.plan.planner import BuildPlan
from roboshard.pipeline.plan.shard_format import ShardFormat
from roboshard.pipeline.recipe import Recipe
from roboshard.pipeline.schema import Schema, instruction_column, is_same_fps
from roboshard.pipeline.sources import Description
from roboshard.pipeline.sources.base import TRACKS
from roboshard.store import Store, damage, recipes
from roboshard.store.episode_ranges import Ranges
from roboshard.store.marks import Marks
from roboshard.store.storage import LocalStorage
from roboshard.store.store import manifest_path
from roboshard.store.version import Version


class Append(Destination):
    """The destination of an append.

    Args:
        store: The store in which the version is published. It must have the base.
        tag: The tag to move. It must name the base, or not exist.
        base: The version that is extended, and whose statistics are applied.
    """

    def __init__(self, store: Store, tag: str, base: Version) -> None:
        super().__init__(store, tag, stats_version=base)
        self._tag: str = tag
        self.base: Version = base
        self._earlier_result: Version | None = None  # the version that this same append gave, if it has run before

    def adapt_recipe(self, recipe: Recipe, description: Description, location: str) -> Recipe:
        """Fill in the columns that the base was built from, where the recipe names none and the source has them."""
        self._check_has_cameras(recipe, description, location)
        manifest = self.base.manifest
        # A version that was built from another version lists that one's tracks as its columns. If the new source is a
        # recording, the columns of the original recording are needed.
        source_is_version = description.format.endswith(" shards")
        recorded = self._original_flags if manifest.is_derived and not source_is_version else manifest.recipe

        extra = tuple(name for name in manifest.tracks if name in description.columns and name not in TRACKS)
        changes: dict[str, Any] = {"extra": recipe.extra or extra}
        if not recipe.preset:
            for track in ("state", "action"):
                is_available = track in recorded and set(recorded[track]) <= description.columns.keys()
                if is_available and getattr(recipe, track) is None:
                    changes[track] = tuple(recorded[track])
            instruction = recorded.get("instruction")
            is_unusual = instruction and instruction != description.instruction
            if is_unusual and not recipe.instruction and instruction_column(str(instruction), description):
                changes["instruction"] = instruction
        return replace(recipe, **changes)

    def check_plan(self, context: Context, plan: BuildPlan) -> None:
        """Raise unless the new episodes fit the base, and the tag can be moved afterwards.

        If the base is itself the result of this append, the append is being run again. The version before that one
        then becomes the base, so that the same version is published again.
        """
        base_store = Store(self.base.storage)
        previous_id = _base_of_same_append(self.base, plan)
        if previous_id and previous_id in base_store.ids():
            self._earlier_result = self.base
            self.base = base_store.open(previous_id)

        if self.base.storage.location != self.storage.location:
            location = self.storage.location
            raise ConfigError(f"--append-to must name a version of {location}. `roboshard copy` puts it there.")
        manifest = self.base.manifest
        _check_same_latents(self.base, context.schema, context.recipe)
        _check_same_transforms(manifest, context.schema, context.recipe)
        _check_same_picture_order(manifest, plan.format, context.recipe)
        _check_same_format(manifest, plan.format, context.schema)
        _check_episodes_follow(self.base, plan)

        # The tag is checked again when it is moved. Checking it here avoids writing shards in vain.
        tagged_id = self.store.tagged(self._tag)
        if tagged_id and tagged_id != self.base.id:
            is_result_of_this_append = _base_of_same_append(self.store.open(tagged_id), plan) == self.base.id
            if not is_result_of_this_append:
                raise self.store.tag_is_elsewhere(self._tag, self.base.id)

    def check_marks(self, context: Context, plan: BuildPlan, marks: Marks) -> None:
        """Raise if a training episode, old or new, is marked as held out."""
        old_leaks = marks.on(self.base).leaked(self.base.numbers("train"))
        new_leaks = leaked_episodes(context, plan, marks)
        leaks = Ranges.joining(old_leaks.spans + new_leaks.spans)
        refuse_leak(leaks, self.storage, "Append to a version that holds them out")

    def begin(self) -> None:
        """Take the lease, which keeps the base's files from being deleted, and then check that they are all there."""
        super().begin()
        base = self.base
        damaged = damage.marked(self.storage) & base.files().keys()
        lost = [*self.store.lost_files(base), *damaged]
        if lost:
            problem = f"{self.storage.url(lost[0])} is missing or damaged"
        elif not self.storage.stat(manifest_path(base.id)):
            problem = "it was removed"
        else:
            return
        raise DamagedError(f"Cannot append to {base}: {problem}. Run that version's own build again first.")

    def write_tables(self, write_new_tables: TableWriter) -> Manifest:
        """Write the new episodes' tables to a temporary folder, and those of all the episodes to the store."""
        with tempfile.TemporaryDirectory() as folder:
            scratch = LocalStorage(folder)
            added = Version(scratch, "", write_new_tables(scratch))  # it is never published, so it has no id
            manifest = concatenate_versions(self.base, added)
        if self._earlier_result and hashlib.sha256(manifest.to_bytes()).hexdigest() != self._earlier_result.id:
            problem = f"{self._earlier_result} has other episodes with these numbers"
            raise ConfigError(f"{problem}. To replace them, append to the one before, with a new --tag.")
        return manifest

    def move_tag(self, id: str) -> None:
        """Move the tag only if it still names the base, so that no concurrent append is lost."""
        self.store.advance_tag(self._tag, self.base.id, id)

    @cached_property
    def _original_flags(self) -> dict[str, Any]:
        """The flags that would make the base straight from a recording."""
        return recipes.to_imitate(self.base)

    def _check_has_cameras(self, recipe: Recipe, description: Description, location: str) -> None:
        """If the recipe's cameras are the base's and the source lacks one, raise an error that shows both sides."""
        base_names = [camera.name for camera in self.base.manifest.cameras]
        cameras = rename_cameras(description, recipe.rename_camera).cameras
        if list(recipe.cameras or ()) != base_names:
            return
        for name in base_names:
            if not any(is_called(camera, name) for camera in cameras):
                source_names = [camera.name for camera in cameras]
                raise camera_mismatch_error((str(self.base), base_names), (location, source_names))


def _base_of_same_append(version: Version, plan: BuildPlan) -> str | None:
    """If a version's last append added just the plan's episodes, return the id of the version that it extended."""
    appends = version.manifest.recipe.get("appended")
    if not appends:
        return None
    # That append may have skipped episodes which are still in the plan, because only decoding shows them to be bad.
    skipped = [exclusion.episode for exclusion in version.manifest.exclusions]
    numbers = np.array(list(plan.episodes))
    numbers = numbers[~np.isin(numbers, skipped)]
    if appends[-1].get("episodes") != str(Ranges.of(numbers)):
        return None
    return str(appends[-1]["to"])


def _check_same_latents(base: Version, schema: Schema, recipe: Recipe) -> None:
    layer = next(iter(base.manifest.layers.values()), None)
    if recipe.latents and not layer:
        raise ConfigError(f"{base} has no latents, so its episodes would lack them. Build from it, with --latents.")
    # The weights are added only so that the flags parse. They are compared by their hashes when they are opened.
    weights = {"vae": recipe.vae, "text_encoder": recipe.text_encoder}
    base_recipe = Recipe.parse(recipes.layer_flags(base.manifest) | weights)
    for key in recipes.LAYER_FLAGS:
        old = getattr(base_recipe, key)
        new = getattr(recipe, key)
        if old != new:
            raise ConfigError(f"{flag(key)} is {new} here, and {old} in the latents of {base}. Leave it out.")
    if layer and (layer.pose_method or "") != schema.pose_method:
        raise ConfigError(f"The poses of {base} are {layer.pose_method}, and these would be {schema.pose_method}.")


def _check_same_transforms(base: Manifest, schema: Schema, recipe: Recipe) -> None:
    """Other transforms and filters than the base's are allowed only if the user has asked for them."""
    # The trip through JSON turns tuples into lists, as the manifest has them. Poses are checked with the latents.
    records = json.loads(canonical_json([transform.record() for transform in schema.transforms]))
    new = [record for record in records if record["name"] != "poses"]
    old = [record for record in base.recipe["transforms"] if record["name"] != "poses"]
    if new != old and not (recipe.preset or recipe.where):
        problem = f"That version's transforms and filters are {old}, and these would be {new}"
        raise ConfigError(f"{problem}. Say which are meant, with --preset (or --preset none) and --where.")


def _check_same_picture_order(base: Manifest, format: ShardFormat, recipe: Recipe) -> None:
    """A camera's channels and rows must be corrected as they were in the base, unless a flag says how they are."""
    shared_keys = {camera.key for camera in base.cameras} & {camera.key for camera in format.cameras}
    for setting, correction in (("channel_order", "bgr"), ("row_order", "upside_down")):
        corrected_before = shared_keys.intersection(base.recipe.get(correction, ()))
        corrected_now = shared_keys.intersection(getattr(format, correction))
        differing = corrected_before ^ corrected_now
        if differing and not getattr(recipe, setting):
            problem = f"That version has {min(differing)} in another order"
            raise ConfigError(f"{problem}. Say with {flag(setting)} how these are.")


def _check_same_format(base: Manifest, format: ShardFormat, schema: Schema) -> None:
    def check(name: str, old: object, new: object) -> None:
        if old != new:
            raise ConfigError(f"The new episodes have {name} {new}, and the version that they join has {old}.")

    if base.fps and not is_same_fps(base.fps, schema.fps):
        check("fps", base.fps, schema.fps)
    check("cameras", _names_and_sizes(base.cameras), _names_and_sizes(format.cameras))
    check("--depth", _names_and_sizes(base.depth), _names_and_sizes(format.depth))
    check("--normalize", base.action.method, format.action.method)
    check("--resize", base.resize, format.resize)
    check("--codec", base.codec, format.codec)
    check("--chunk", base.chunk, format.chunk)
    check("--jpeg-quality", base.jpeg.jpeg_quality, format.jpeg.jpeg_quality)
    check("--jpeg-chroma", base.jpeg.jpeg_chroma, format.jpeg.jpeg_chroma)


def _names_and_sizes(cameras: tuple[Camera, ...]) -> list[tuple[str, int, int]]:
    return [(camera.name, camera.height, camera.width) for camera in cameras]


def _check_episodes_follow(base: Version, plan: BuildPlan) -> None:
    """The new episodes must not be in the base already, and their numbers must come after all of the base's."""
    base_number_by_uid = dict(base.episodes[["uid", "number"]].tolist())
    for number, episode in plan.episodes.items():
        base_number = base_number_by_uid.get(episode.source.uid.encode())
        if base_number is not None and base_number != number:
            raise ConfigError(
                f"Episode {number} is in that version under another number, so the source's numbers have shifted. "
                "Build all of it, with --stats-from, or if it is a new recording pass --renumber."
            )
    first = min(plan.episodes)
    last = int(base.episodes["number"][-1])
    if first <= last:
        problem = f"Episodes keep their numbers, and episode {first} does not come after that version's last, {last}"
        remedy = f"If the source is a new recording, pass --renumber; if it has grown, --episodes {last + 1}:"
        raise ConfigError(f"{problem}. {remedy}")
