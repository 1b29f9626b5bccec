"""A policy behind openpi's websocket protocol: msgpack both ways, metadata first, and an error as a text frame."""

import copy
import hmac
import ipaddress
import logging
import math
import socket
import threading
import time
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

import msgpack
import numpy as np
from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request, Response
from websockets.sync.server import Server, ServerConnection, serve

from roboshard.errors import ConfigError, RoboshardError, summary
from roboshard.train.deploy.inference import Controller

MAX_MESSAGE_BYTES = 64 << 20

_log = logging.getLogger("roboshard")


def _encode(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        raise TypeError(f"{type(value).__name__} cannot be sent")
    return {b"__ndarray__": True, b"data": value.tobytes(), b"dtype": value.dtype.str, b"shape": value.shape}


def _decode(mapping: dict[Any, Any]) -> Any:
    """Arrays of numbers and texts alone. One of objects would be pointers."""
    if b"__npgeneric__" in mapping:
        return mapping[b"data"]
    if b"__ndarray__" not in mapping:
        return mapping
    dtype, shape = np.dtype(mapping[b"dtype"]), mapping[b"shape"]
    if dtype.kind not in "biufUS" or math.prod(shape) * dtype.itemsize != len(mapping[b"data"]):
        raise ValueError(f"an array of {dtype} {shape} does not have numbers for its shape")
    return np.frombuffer(mapping[b"data"], dtype).reshape(shape)


def _channels_last(images: Any) -> dict[str, Any]:
    if not isinstance(images, Mapping):
        raise ConfigError("`images` must be a dictionary of pictures, by camera.")
    arrays = {name: np.asarray(image) for name, image in images.items()}
    return {
        name: array.transpose(1, 2, 0) if array.ndim == 3 and len(array) == 3 != array.shape[2] else array
        for name, array in arrays.items()
    }


def _as_observation(message: Any) -> dict[str, Any]:
    if not isinstance(message, dict):
        raise ConfigError(
            f"A message must be a dictionary with `images`, `state` and `prompt`, not {type(message).__name__}."
        )
    observation = dict(message)
    if "images" in message:
        observation["images"] = _channels_last(message["images"])
    if "history" in message:
        observation["history"] = list(map(_as_observation, message["history"]))
    if "prompt" in message:
        prompt = message["prompt"].item() if isinstance(message["prompt"], np.ndarray) else message["prompt"]
        prompt = prompt.decode() if isinstance(prompt, bytes) else prompt
        if not isinstance(prompt, str):
            raise ConfigError(f"`prompt` must be text, not {type(prompt).__name__}.")
        observation["instruction"] = prompt
    return observation


def _read(message: str | bytes) -> dict[str, Any]:
    try:
        return _as_observation(msgpack.unpackb(message, object_hook=_decode))
    except (ValueError, TypeError, KeyError, RecursionError, msgpack.UnpackException) as error:
        raise ConfigError(f"The message is not an observation in openpi's msgpack: {summary(error)}") from None


def _is_loopback(host: str) -> bool:
    try:
        addresses = socket.getaddrinfo(host, None)
    except OSError as error:
        raise ConfigError(f"--host {host!r} is no address of this machine: {error.strerror}.") from None
    return all(ipaddress.ip_address(address[4][0]).is_loopback for address in addresses)


class PolicyServer:
    """Each connection has noise of its own, from seed 0, and they take turns at the model.

    Args:
        controller: The policy.
        refs: The versions that it was trained on, which clients are told.
        api_key: What a client must send, if anything.
    """

    def __init__(self, controller: Controller, refs: list[str], api_key: str | None) -> None:
        self._controller = controller
        self._api_key = api_key
        self._turn = threading.Lock()
        preprocessor = controller.preprocessor
        action_order = sorted(
            range(preprocessor.action.width), key=(preprocessor.action_order or range(1 << 16)).__getitem__
        )
        self._metadata = {
            "cameras": [names[0] for names in preprocessor.cameras.values() if names],
            "image_size": preprocessor.image_size,
            "state_dim": preprocessor.recorded_state_dim,
            "action_names": [preprocessor.action.names[place] for place in action_order],
            "chunk": controller.model.spec.chunk,
            "fps": preprocessor.fps,
            "version_ids": [ref.rpartition("@")[2] for ref in refs],
        }

    def listen(self, host: str, port: int) -> Server:
        if not self._api_key and not _is_loopback(host):
            raise ConfigError(f"Anyone who can reach {host} could use the policy. Pass --api-key, or leave out --host.")
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            # A browser sends an Origin, so no web page that is open on this machine can connect.
            options: dict[str, Any] = {"origins": [None], "compression": None, "max_size": MAX_MESSAGE_BYTES}
            return serve(self._talk, host, port, process_request=self._admit, family=family, **options)
        except OSError as error:
            raise ConfigError(f"Cannot listen on {host}:{port}: {error.strerror}. Try another --port.") from None

    def _admit(self, connection: ServerConnection, request: Request) -> Response | None:
        if request.path == "/healthz":
            return connection.respond(HTTPStatus.OK, "OK\n")
        sent = " ".join(request.headers.get_all("Authorization")).encode(errors="surrogateescape")
        if self._api_key and not hmac.compare_digest(sent, f"Api-Key {self._api_key}".encode()):
            return connection.respond(HTTPStatus.UNAUTHORIZED, "The API key is missing or wrong.\n")
        return None

    def _talk(self, connection: ServerConnection) -> None:
        controller = copy.copy(self._controller)
        controller.reset()
        try:
            connection.send(msgpack.packb(self._metadata))
            for message in connection:
                connection.send(self._answer(controller, message))
        except ConnectionClosed as error:  # also for a message past the limit, whose sender is told so
            _log.info("A client has gone: %s", summary(error))

    def _answer(self, controller: Controller, message: str | bytes) -> str | bytes:
        try:
            observation = _read(message)
            with self._turn:
                start = time.perf_counter()
                actions = controller.chunk(observation)
        except (RoboshardError, ValueError, TypeError) as error:
            return str(error).replace("'instruction'", "'prompt'")
        if not np.isfinite(actions).all():
            return "The policy's actions for this observation are not finite."
        timing = {"infer_ms": 1000 * (time.perf_counter() - start)}
        return bytes(msgpack.packb({"actions": actions, "server_timing": timing}, default=_encode))
