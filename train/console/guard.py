"""Who may ask: the token, and the checks that keep other web pages out."""

import ipaddress
import secrets
from collections.abc import Collection, Mapping
from urllib.parse import urlsplit

MAX_BODY = 1 << 20
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class Refusal(Exception):
    """`code` names a string of the page, which shows it in the reader's language."""

    def __init__(self, status: int, code: str, detail: str = "") -> None:
        super().__init__(status, code, detail)
        self.status, self.code, self.detail = status, code, detail


def _is_ours(host: str, names: Collection[str]) -> bool:
    """Any port, for the sake of tunnels. Any address, since only a name can be pointed here by someone else."""
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name in ("localhost", *map(str.lower, names)) or bool(ipaddress.ip_address(name))
    except ValueError:
        return False


def admit(path: str, headers: Mapping[str, str], token: str, names: Collection[str]) -> None:
    host = headers.get("host", "")
    if not _is_ours(host, names):
        raise Refusal(403, "host", "This name is not the console's. --allow-host adds one.")
    if headers.get("origin") not in (None, f"http://{host}", f"https://{host}"):
        raise Refusal(403, "origin")
    given = headers.get("authorization", "").encode(errors="replace")
    if (
        path != "/"
        and not path.startswith("/static/")
        and not secrets.compare_digest(given, f"Bearer {token}".encode())
    ):
        raise Refusal(401, "token")
    if "transfer-encoding" in headers or int(headers.get("content-length", 0)) > MAX_BODY:
        raise Refusal(413, "too_large", f"A request must state its length, of at most {MAX_BODY:,} bytes.")
