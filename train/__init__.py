"""Train a policy by imitation (`fit`), load it for a robot (`load_policy`), or write a new kind (`Policy`).

`policies/` has the models, `loop/` the training loop, `runs/` the files that a run writes, and `deploy/` the code that
uses a trained policy. `rl/` has PPO, `console/` the web console, and `demo/` the `roboshard demo` command.
"""

from typing import TYPE_CHECKING

from roboshard.lazy import lazy_names

__all__ = ["Policy", "fit", "load_policy"]

if TYPE_CHECKING:
    from roboshard.train.deploy.inference import load_policy
    from roboshard.train.loop.fit import fit
    from roboshard.train.policies.base import Policy
else:  # Each name is imported on first use, so that `roboshard --help` does not need torch.
    __getattr__ = lazy_names(
        __name__, {"Policy": ".policies.base", "fit": ".loop.fit", "load_policy": ".deploy.inference"}
    )
