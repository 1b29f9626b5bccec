"""Runs `roboshard collect`: plays a robot's policy in an environment, and stores the episodes as a new version.

The episodes are written to a temporary LeRobot dataset, which the ordinary build then turns into shards. They are
appended to an existing version, or stand alone if the store is new.
"""

import logging
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from roboshard.cli.progress import Progress
from roboshard.config import settings
from roboshard.errors import ConfigError, RoboshardError
from roboshard.pipeline import Built, build
from roboshard.store import LATEST, Store, check_tag, load_version, split_reference
from roboshard.store.marks import Marks
from roboshard.store.version import Version
from roboshard.train.deploy.evaluation import play
from roboshard.train.deploy.inference import Controller
from roboshard.train.deploy.recording import Layout, Step, write_dataset
from roboshard.train.environments import make_env
from roboshard.train.runs.checkpoints import Checkpoint
from roboshard.train.tabletop import ENV_ID

_FIRST_SEED = 2_000_000  # far above the seeds that `roboshard eval` scores on, so that those scenes stay unseen
_DEFAULT_FPS = 10  # for a version that has no frame rate

_log = logging.getLogger("roboshard")


@dataclass(frozen=True)
class Collection:
    """The options of `roboshard collect`."""

    episodes: int  # how many to play, including any that `only_successes` then drops
    env: str | None = None  # default: the environment that the policy was fine-tuned in, or else the demo's
    seed: int | None = None  # the first episode's seed; default: _FIRST_SEED plus that episode's number
    only_successes: bool = False
    tag: str = LATEST  # the new version's tag
    max_steps: int | None = None  # replaces the environment's time limit


def collect(policy: Controller, checkpoint: Checkpoint, reference: str, options: Collection) -> str:
    """Play `policy`, which was loaded from `checkpoint`, and return the new version as STORE@ID.

    `reference` is STORE or STORE@TAG, the version to append to. If the store has no version yet, the new one holds
    only the rollouts, with the cameras and the statistics of the version that the policy was trained on.
    """
    location, _ = split_reference(reference)
    store = Store(location)
    tag = check_tag(options.tag)
    is_appending = bool(store.ids()) or location != reference
    # The rollouts get the cameras, the dimensions' names and the statistics of `template`.
    template = load_version(reference if is_appending else _training_reference(policy, checkpoint))
    first_number = _next_episode_number(store)
    _check_widths(policy, template)
    if is_appending:
        _check_can_append(store, location, template, tag)

    manifest = template.manifest
    cameras = [camera.name for camera in manifest.cameras]
    layout = Layout(cameras, manifest.state.names, manifest.action.names, manifest.fps or _DEFAULT_FPS)
    env_id = options.env or checkpoint.record.env or ENV_ID
    first_seed = _FIRST_SEED + first_number if options.seed is None else options.seed
    episodes = _play_episodes(policy, env_id, template, options, first_seed)
    with tempfile.TemporaryDirectory(prefix="roboshard-rollouts-") as folder:
        steps_written = write_dataset(Path(folder), layout, episodes, first_number)
        if not steps_written:
            raise RoboshardError("No episode succeeded, so there is nothing to keep.")
        build_options: dict[str, Any]
        if is_appending:
            build_options = {"append_to": reference, "preset": "none"}
        else:
            build_options = manifest.build_options() | {"stats_from": template}
            build_options.pop("depth", None)  # rollouts have no depth maps
        try:
            built: Built = build(folder, store.storage.location, tag=tag, **build_options)
        except RoboshardError as error:
            raise RoboshardError(f"{error}\nThe rollouts were not stored. The same seed plays them again.") from None
    return built.ref


def _training_reference(policy: Controller, checkpoint: Checkpoint) -> str:
    """STORE@ID of the version whose statistics the policy uses. A checkpoint may list several versions."""
    return next(ref for ref in checkpoint.record.refs if ref.endswith(policy.preprocessor.version))


def _next_episode_number(store: Store) -> int:
    """One more than the highest episode number in any version or mark of the store, so that no number is reused."""
    used = [int(store.open(version_id).episodes["number"][-1]) for version_id in store.ids()]
    used += [episode.number for episode in Marks.load(store.storage).episodes]
    return max(used, default=-1) + 1


def _check_widths(policy: Controller, version: Version) -> None:
    state_matches = version.manifest.state.width == policy.preprocessor.state.width
    action_matches = version.manifest.action.width == policy.preprocessor.action.width
    if not (state_matches and action_matches):
        raise ConfigError(f"The state or the action of {version} has another width than the policy's.")


def _check_can_append(store: Store, location: str, version: Version, tag: str) -> None:
    """Raise the errors that the build would raise, before any time is spent on playing."""
    if version.manifest.depth:
        raise ConfigError(f"{version} has depth, which rollouts lack. Collect into a new store.")
    leaked = Marks.of_version(version).leaked(version.numbers("train"))
    if leaked.spans:
        raise ConfigError(
            f"{version} trains on episodes {leaked}, which are marked as held out. "
            f"Add to a version that was built from the marks, as in {location}@curated."
        )
    if store.tagged(tag) not in (None, version.id):
        raise store.tag_is_elsewhere(tag, version.id)


def _play_episodes(
    policy: Controller, env_id: str, template: Version, options: Collection, first_seed: int
) -> Iterator[list[Step]]:
    """Yield the steps of each episode to keep, with their actions converted to the form that the version stores."""
    cameras = [camera.name for camera in template.manifest.cameras]
    successes = 0
    env = make_env(env_id, max_episode_steps=options.max_steps)
    with env, Progress("playing", options.episodes, "episodes") as progress:
        for episode in range(options.episodes):
            steps = list(play(env, policy, first_seed + episode))
            env_cameras = steps[0].observation.get("images", ())
            settings.refuse_unknown(f"camera, which {template.name} needs, in {env_id}:", cameras, env_cameras)
            succeeded = any(step.success for step in steps)
            if succeeded:
                successes += 1
            progress.advance(1)
            if succeeded or not options.only_successes:
                yield [step._replace(action=policy.preprocessor.as_stored(step.action)) for step in steps]
    _log.info("%d of %d episodes succeeded.", successes, options.episodes)
