"""Decides which HTTP requests the console serves. `app.py` checks every request here before it is routed.

The API needs the token that the console printed when it started. The Host and Origin checks keep other web pages in
the user's browser from reaching the console.
"""

import ipaddress
import secrets
from collections.abc import Collection, Mapping
from urllib.parse import urlsplit

from roboshard.train.console.errors import ApiError

SECURITY_HEADERS = {  # added to every response
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_MAX_BODY_BYTES = 1 << 20


def check_request(path: str, headers: Mapping[str, str], token: str, allowed_hosts: Collection[str]) -> None:
    """Check that a request may be served.

    Args:
        path: The path of the request's URL.
        headers: The request's headers, by their lowercase names.
        token: The secret that the request must carry, unless it is for the page's own files.
        allowed_hosts: Host names that are accepted besides `localhost` and IP addresses.

    Raises:
        ApiError: If the Host, the Origin or the token is wrong, or the body is too large or of unknown length.
    """
    host = headers.get("host", "")
    if not _is_allowed_host(host, allowed_hosts):
        raise ApiError(403, "host", "This name is not the console's. --allow-host adds one.")
    if headers.get("origin") not in (None, f"http://{host}", f"https://{host}"):
        raise ApiError(403, "origin")

    is_page_file = path == "/" or path.startswith("/static/")
    authorization = headers.get("authorization", "").encode(errors="replace")
    if not is_page_file and not secrets.compare_digest(authorization, f"Bearer {token}".encode()):
        raise ApiError(401, "token")

    if "transfer-encoding" in headers or int(headers.get("content-length", 0)) > _MAX_BODY_BYTES:
        raise ApiError(413, "too_large", f"A request must state its length, of at most {_MAX_BODY_BYTES:,} bytes.")


def _is_allowed_host(host_header: str, allowed_hosts: Collection[str]) -> bool:
    """The port is ignored, because a tunnel may change it.

    Every IP address is allowed. The danger is DNS rebinding, in which an attacker points a name at this machine.
    """
    try:
        hostname = urlsplit(f"//{host_header}").hostname or ""
        if hostname == "localhost" or hostname in [name.lower() for name in allowed_hosts]:
            return True
        ipaddress.ip_address(hostname)  # raises ValueError unless it is an IP address
    except ValueError:
        return False
    return True
