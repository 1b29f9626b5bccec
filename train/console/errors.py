"""Turns the console's errors into the JSON that its page shows: `{"code": ..., "detail": ...}`.

The code selects the message `error.CODE` in `static/strings.js`, so that the page can show it in the reader's language.
The detail is English text, or a value that the message has a blank for.
"""

import re

from roboshard.errors import ConfigError, DamagedError, DiskError, StorageError, StoreError

# (class, HTTP status, code). The first match wins, so a subclass comes before its base class.
_ERROR_CODES = (
    (ConfigError, 400, "refused"),
    (DamagedError, 409, "damaged"),
    (StoreError, 409, "unusable"),
    (DiskError, 500, "disk"),
    (StorageError, 500, "storage"),
)
_SENTENCE_BREAK = re.compile(r"(?<=\.)\s+")
_COMMAND_OR_FLAG = re.compile(r"`|(?<!\S)--[a-z]")  # messages put commands in backticks


class ApiError(Exception):
    """Ends a request with an HTTP error status.

    Args:
        status: The HTTP status.
        code: Selects the page's message `error.CODE`.
        detail: English text to show beside that message, or the value for its blank.
    """

    def __init__(self, status: int, code: str, detail: str = "") -> None:
        super().__init__(status, code, detail)
        self.status = status
        self.code = code
        self.detail = detail


def as_api_error(error: Exception) -> ApiError:
    """Give any error an HTTP status and a code, according to its class."""
    if isinstance(error, ApiError):
        return error
    detail = without_cli_advice(str(error))
    for error_class, status, code in _ERROR_CODES:
        if isinstance(error, error_class):
            return ApiError(status, code, detail)
    return ApiError(500, "failed", detail)


def error_json(error: Exception) -> dict[str, str]:
    api_error = as_api_error(error)
    return {"code": api_error.code, "detail": _as_valid_utf8(api_error.detail)}


def without_cli_advice(message: str) -> str:
    """Drop the sentences that name a command or a flag, which someone in a browser cannot use.

    The first sentence always stays, because it states the cause.
    """
    cause, *later_sentences = _SENTENCE_BREAK.split(_as_valid_utf8(message))
    kept = [sentence for sentence in later_sentences if not _COMMAND_OR_FLAG.search(sentence)]
    return " ".join([cause, *kept])


def _as_valid_utf8(text: str) -> str:
    """Replace the surrogates that stand for a file name's undecodable bytes, since a response cannot encode them."""
    return text.encode(errors="replace").decode()
