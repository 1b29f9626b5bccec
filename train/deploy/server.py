"""The server of `roboshard serve`, which offers a trained policy to robots over openpi's websocket protocol.

When a client connects, the server sends its metadata. The client then sends observations, and gets a chunk of actions
for each. All these messages are msgpack. An error is sent as a text message instead, and the connection stays open.
"""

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
from roboshard.loaders import Preprocessor
from roboshard.train.deploy.inference import Controller

MAX_MESSAGE_BYTES = 64 << 20

# NumPy's codes for bool, signed and unsigned integers, floats and strings. An array of objects would hold pointers.
_SAFE_DTYPE_KINDS = "biufUS"

_log = logging.getLogger("roboshard")


class PolicyServer:
    """Serves one policy to any number of clients, each in its own thread. They use the model one at a time.

    Each connection's noise starts from seed 0, so one client's actions do not depend on the other clients.

    Args:
        controller: The result of `load_policy`.
        refs: The versions that the policy was trained on, as STORE@ID. The metadata has their ids.
        api_key: The key that clients must send, or None to accept all clients.
    """

    def __init__(self, controller: Controller, refs: list[str], api_key: str | None) -> None:
        self._controller = controller
        self._api_key = api_key
        self._model_lock = threading.Lock()
        preprocessor = controller.preprocessor
        self._metadata = {
            "cameras": [names[0] for names in preprocessor.cameras.values() if names],
            "image_size": preprocessor.image_size,
            "state_dim": preprocessor.recorded_state_dim,
            "action_names": _action_names_in_recorded_order(preprocessor),
            "chunk": controller.model.spec.chunk,
            "fps": preprocessor.fps,
            "version_ids": [ref.rpartition("@")[2] for ref in refs],
        }

    def listen(self, host: str, port: int) -> Server:
        """Open the port, or with 0 any free one. Call `serve_forever` on the result to answer clients.

        Raises:
            ConfigError: If the port cannot be opened, or if other machines could reach it and there is no API key.
        """
        if not self._api_key and not _is_loopback(host):
            raise ConfigError(f"Anyone who can reach {host} could use the policy. Pass --api-key, or leave out --host.")
        try:
            return serve(
                self._handle_connection,
                host,
                port,
                process_request=self._check_request,
                family=socket.AF_INET6 if ":" in host else socket.AF_INET,
                origins=[None],  # Browsers always send an Origin header, so this keeps web pages from connecting.
                compression=None,
                max_size=MAX_MESSAGE_BYTES,
            )
        except OSError as error:
            raise ConfigError(f"Cannot listen on {host}:{port}: {error.strerror}. Try another --port.") from None

    def _check_request(self, connection: ServerConnection, request: Request) -> Response | None:
        """Answer a health check or refuse a wrong key. Returning None lets the websocket handshake go ahead."""
        if request.path == "/healthz":
            return connection.respond(HTTPStatus.OK, "OK\n")
        authorization = " ".join(request.headers.get_all("Authorization")).encode(errors="surrogateescape")
        if self._api_key and not hmac.compare_digest(authorization, f"Api-Key {self._api_key}".encode()):
            return connection.respond(HTTPStatus.UNAUTHORIZED, "The API key is missing or wrong.\n")
        return None

    def _handle_connection(self, connection: ServerConnection) -> None:
        controller = copy.copy(self._controller)  # The copy uses the same model, and `reset` gives it its own state.
        controller.reset()
        try:
            connection.send(msgpack.packb(self._metadata))
            for message in connection:
                connection.send(self._reply(controller, message))
        except ConnectionClosed as error:  # A message over the size limit also ends here.
            _log.info("A client has gone: %s", summary(error))

    def _reply(self, controller: Controller, message: str | bytes) -> str | bytes:
        """The predicted chunk as msgpack bytes, or an error as text."""
        try:
            observation = _unpack_observation(message)
            with self._model_lock:
                start = time.perf_counter()
                actions = controller.chunk(observation)
        except (RoboshardError, ValueError, TypeError) as error:
            return str(error).replace("'instruction'", "'prompt'")  # That is the key's name in openpi's messages.
        if not np.isfinite(actions).all():
            return "The policy's actions for this observation are not finite."
        timing = {"infer_ms": 1000 * (time.perf_counter() - start)}
        return bytes(msgpack.packb({"actions": actions, "server_timing": timing}, default=_pack_array))


def _action_names_in_recorded_order(preprocessor: Preprocessor) -> list[str]:
    """A mixture can reorder the dimensions for training, while the actions that are served have the robot's order."""
    names = preprocessor.action.names
    if not preprocessor.action_order:
        return list(names)
    return [names[index] for index in np.argsort(preprocessor.action_order)]


def _is_loopback(host: str) -> bool:
    try:
        address_infos = socket.getaddrinfo(host, None)
    except OSError as error:
        raise ConfigError(f"--host {host!r} is no address of this machine: {error.strerror}.") from None
    addresses = [ipaddress.ip_address(socket_address[0]) for *_, socket_address in address_infos]
    return all(address.is_loopback for address in addresses)


def _pack_array(value: Any) -> Any:
    """The hook with which msgpack writes a NumPy array in openpi's form."""
    if not isinstance(value, np.ndarray):
        raise TypeError(f"{type(value).__name__} cannot be sent")
    return {b"__ndarray__": True, b"data": value.tobytes(), b"dtype": value.dtype.str, b"shape": value.shape}


def _unpack_array(mapping: dict[Any, Any]) -> Any:
    """The hook with which msgpack reads openpi's NumPy arrays and scalars. Other mappings are left as they are."""
    if b"__npgeneric__" in mapping:
        return mapping[b"data"]
    if b"__ndarray__" not in mapping:
        return mapping
    dtype = np.dtype(mapping[b"dtype"])
    shape = mapping[b"shape"]
    if dtype.kind not in _SAFE_DTYPE_KINDS or math.prod(shape) * dtype.itemsize != len(mapping[b"data"]):
        raise ValueError(f"an array of {dtype} {shape} does not have numbers for its shape")
    return np.frombuffer(mapping[b"data"], dtype).reshape(shape)


def _unpack_observation(message: str | bytes) -> dict[str, Any]:
    try:
        return _to_observation(msgpack.unpackb(message, object_hook=_unpack_array))
    except (ValueError, TypeError, KeyError, RecursionError, msgpack.UnpackException) as error:
        raise ConfigError(f"The message is not an observation in openpi's msgpack: {summary(error)}") from None


def _to_observation(message: Any) -> dict[str, Any]:
    """Convert an unpacked message into the controller's form: channels-last images, and `prompt` as `instruction`."""
    if not isinstance(message, dict):
        raise ConfigError(
            f"A message must be a dictionary with `images`, `state` and `prompt`, not {type(message).__name__}."
        )
    observation = dict(message)
    if "images" in message:
        if not isinstance(message["images"], Mapping):
            raise ConfigError("`images` must be a dictionary of pictures, by camera.")
        observation["images"] = {camera: _channels_last(image) for camera, image in message["images"].items()}
    if "history" in message:
        observation["history"] = [_to_observation(step) for step in message["history"]]
    if "prompt" in message:
        observation["instruction"] = _prompt_text(message["prompt"])
    return observation


def _channels_last(image: Any) -> Any:
    array = np.asarray(image)
    is_channels_first = array.ndim == 3 and array.shape[0] == 3 and array.shape[2] != 3
    return array.transpose(1, 2, 0) if is_channels_first else array


def _prompt_text(prompt: Any) -> str:
    """A client may send the prompt as a string, as bytes, or as a NumPy array with one of those."""
    if isinstance(prompt, np.ndarray):
        prompt = prompt.item()
    if isinstance(prompt, bytes):
        prompt = prompt.decode()
    if not isinstance(prompt, str):
        raise ConfigError(f"`prompt` must be text, not {type(prompt).__name__}.")
    return prompt
