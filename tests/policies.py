"""Policies that show what the trainer does."""

import os
import random
import resource
import signal
import time
from pathlib import Path

import numpy as np
import torch

from examples.own_policy import Perceptron
from roboshard.errors import RoboshardError
from roboshard.train import Policy


class Restless(Perceptron):
    """It draws from every generator, and sends itself the signal in SIGNAL_AT, as NAME:STEP."""

    def __init__(self, spec):
        super().__init__(spec)
        self.calls = torch.nn.Buffer(torch.zeros((), dtype=torch.int64))

    def loss(self, batch):
        self.calls += self.training
        name, _, step = os.environ.get("SIGNAL_AT", ":0").partition(":")
        if self.training and self.calls == int(step) and os.environ.get("RANK", "1") == "1":
            os.kill(os.getpid(), signal.Signals[name])
        return {"loss": super().loss(batch)["loss"] * (1 + self.training * (random.random() + np.random.random()))}


class Gated(Restless):
    """If the folder in GATES has a file that is named by a step, it says that it has come there, and waits."""

    def loss(self, batch):
        gate = Path(os.environ["GATES"], str(int(self.calls) + 1))
        while self.training and gate.exists():
            gate.with_suffix(".reached").touch()
            time.sleep(0.1)
        return super().loss(batch)


class Filling(Restless):
    """From its fourth step on, the disk has no room for a file to grow past 400 bytes."""

    def loss(self, batch):
        if self.calls == 3:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (400, 400))
        return super().loss(batch)


class Remembering(Policy):
    """Its actions follow from a window of states."""

    def __init__(self, spec):
        super().__init__(spec)
        self.layer = torch.nn.Linear(len(spec.windows["state"]) * spec.state_dim, spec.chunk * spec.action_dim)

    def predict(self, batch):
        return self.layer(batch["state_window"].flatten(1)).unflatten(1, (self.spec.chunk, -1))

    def loss(self, batch):
        return {"loss": (self.predict(batch) - batch["action_chunk"]).square().mean((1, 2))}


class Fragile(Perceptron):
    def loss(self, batch):
        return {"loss": super().loss(batch)["loss"] / ((batch["episode_index"] != 4) | (batch["frame_index"] != 7))}


class Failing(Perceptron):
    """Its third step fails on rank 1. Ending a process group hangs, as NCCL's does while another rank waits."""

    calls = 0

    def loss(self, batch):
        torch.distributed.destroy_process_group = lambda: time.sleep(600)
        self.calls += 1
        if self.calls == 3 and os.environ["RANK"] == "1":
            raise RoboshardError("rank 1's own error")
        return super().loss(batch)


class Affine(Policy):
    """Small enough for its checkpoints to be kept with the tests."""

    def __init__(self, spec):
        super().__init__(spec)
        self.layer = torch.nn.Linear(spec.state_dim, spec.action_dim)

    def predict(self, batch):
        return self.layer(batch["state"])[:, None].expand(-1, self.spec.chunk, -1)

    def loss(self, batch):
        return {"loss": (self.predict(batch) - batch["action_chunk"]).square().mean((1, 2))}


class Counting(Policy):
    """Its normalized action for step k of a chunk is k, plus the first value of the normalized state."""

    def __init__(self, spec):
        super().__init__(spec)
        self.unused = torch.nn.Parameter(torch.zeros(()))

    def predict(self, batch):
        return (torch.arange(self.spec.chunk)[:, None] + batch["state"][:, None, :1]).expand(
            -1, -1, self.spec.action_dim
        )

    def loss(self, batch):
        return {"loss": batch["frame_index"] + 0 * self.unused, "second": batch["dataset_index"].float()}
