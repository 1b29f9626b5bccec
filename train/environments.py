"""Makes Gymnasium environments from the names that `roboshard ppo`, `eval` and `collect` are given."""

from typing import Any

import gymnasium

import roboshard.train.tabletop  # noqa: F401 - importing it registers the demo's environment
from roboshard.errors import ConfigError, summary
from roboshard.train.plugins import import_from_here


def make_env(name: str, default_time_limit: int | None = None, **options: Any) -> gymnasium.Env[Any, Any]:
    """Make one environment.

    Args:
        name: A Gymnasium ID, or MODULE:ID if importing that module registers the ID.
        default_time_limit: The most steps in an episode. It applies only if the environment has no time limit.
        **options: Passed on to `gymnasium.make`.

    Raises:
        ConfigError: If Gymnasium cannot make the environment.
    """
    module, _, env_id = name.rpartition(":")
    # roboshard's own environments are registered already, so the module in their name is ignored. Saved runs may
    # say `train.tabletop:roboshard/Tabletop-v0`, and importing that could run a user's own `train` module.
    if module and not env_id.startswith("roboshard/"):
        import_from_here(module)
    try:
        env = gymnasium.make(env_id, **options)
    except (gymnasium.error.Error, ImportError) as error:
        raise ConfigError(f"Gymnasium cannot make {name!r}: {summary(error)}") from None
    if default_time_limit is None or has_time_limit(env):
        return env
    return gymnasium.wrappers.TimeLimit(env, default_time_limit)


def has_time_limit(env: gymnasium.Env[Any, Any]) -> bool:
    return bool(env.spec and env.spec.max_episode_steps)
