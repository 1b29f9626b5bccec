"""A CUDA event with a CPU fallback. The training step uses it to wait for results and to time the wait for a batch.

A GPU does its work later than Python queues it, so Python's clock cannot tell how long the GPU was idle.
"""

import time
from typing import Any

import torch


class DeviceEvent:
    """The moment at which the device finishes all the work that is queued so far. On a CPU, that is the present."""

    def __init__(self, device: torch.device) -> None:
        self._cpu_time = time.perf_counter()
        self._cuda_event: Any = None
        if device.type == "cuda":
            self._cuda_event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
            self._cuda_event.record()

    def wait(self) -> None:
        """Block until the device has reached this event."""
        if self._cuda_event is not None:
            self._cuda_event.synchronize()

    def seconds_since(self, earlier: "DeviceEvent") -> float:
        """The device's time from an earlier event to this one. The device must have reached both."""
        if self._cuda_event is None:
            return self._cpu_time - earlier._cpu_time
        milliseconds = earlier._cuda_event.elapsed_time(self._cuda_event)
        return float(milliseconds) / 1000
