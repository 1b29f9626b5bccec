"""What went wrong, as a code that the page has in each language, and the error's own words."""

import re

from roboshard.errors import ConfigError, DamagedError, DiskError, StorageError, StoreError
from roboshard.train.console.guard import Refusal

_KINDS = (  # the first that fits
    (ConfigError, 400, "refused"),
    (DamagedError, 409, "damaged"),
    (StoreError, 409, "unusable"),
    (DiskError, 500, "disk"),
    (StorageError, 500, "storage"),
)
_COMMAND = re.compile(r"`|(?<!\S)--[a-z]")


def without_advice(message: str) -> str:
    """Its first sentence, which is the cause, and those later ones that name no command or flag."""
    cause, *rest = re.split(r"(?<=\.)\s+", message.encode(errors="replace").decode())
    return " ".join([cause, *(sentence for sentence in rest if not _COMMAND.search(sentence))])


def as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    status, code = next((known[1:] for known in _KINDS if isinstance(error, known[0])), (500, "failed"))
    return Refusal(status, code, without_advice(str(error)))


def problem(error: Exception) -> dict[str, str]:
    refusal = as_refusal(error)
    return {"code": refusal.code, "detail": refusal.detail.encode(errors="replace").decode()}
