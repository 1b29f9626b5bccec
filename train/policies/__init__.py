"""The policy models. `find_policy` turns the value of `--policy` into a class: ACT, flow matching, or a user's.

`base.py` defines what every policy implements, and `act.py` and `flow.py` are the two built-in policies. The other
files are their parts.
"""

from roboshard.errors import ConfigError, suggest
from roboshard.train.plugins import CLASS_REFERENCE, find_class
from roboshard.train.policies.act import Act
from roboshard.train.policies.base import Policy
from roboshard.train.policies.flow import Flow

BUILT_IN: dict[str, type[Policy]] = {"act": Act, "flow": Flow}  # by the name that `--policy` takes


def find_policy(name: str) -> type[Policy]:
    """Look up a policy class by name.

    Args:
        name: "act", "flow", or "MODULE:CLASS", where the module is installed or lies in the current folder.

    Returns:
        A subclass of `Policy`, which is built from a `PolicySpec`.

    Raises:
        ConfigError: If the name is unknown, the module cannot be imported, or the class is not a `Policy`.
    """
    if name in BUILT_IN:
        return BUILT_IN[name]
    if not CLASS_REFERENCE.fullmatch(name):
        raise ConfigError(f"There is no policy {name!r}. {suggest(name, [*BUILT_IN, 'MODULE:CLASS'])}")
    policy_class: type[Policy] = find_class(name, Policy)
    return policy_class
