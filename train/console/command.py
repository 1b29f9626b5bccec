"""`roboshard console`: starting the web server for the page that reviews episodes and watches runs.

The server's routes are in app.py. Every request to its API needs a token, which is made here, anew at each start.
"""

import argparse
import secrets
import socket
from pathlib import Path

from roboshard.cli import Command, Example
from roboshard.config import settings
from roboshard.errors import ConfigError

_ALL_INTERFACES = ("0.0.0.0", "::")


def _declare(parser: argparse.ArgumentParser) -> None:
    folders = parser.add_argument_group("what it shows")
    folders.add_argument("--stores", metavar="DIR", default="stores", help="The folder that holds the stores.")
    folders.add_argument("--runs", metavar="DIR", default="runs", help="The folder that holds the runs.")
    network = parser.add_argument_group("where it listens")
    network.add_argument("--port", metavar="N", default=8080, help="The port. 0 takes any free one.")
    network.add_argument(
        "--host", metavar="ADDRESS", default="127.0.0.1", help="0.0.0.0 opens it to the network, without encryption."
    )
    network.add_argument("--allow-host", metavar="A,B", default="", help="More host names that browsers may use.")


def _local_folder(flag: str, given: str) -> Path:
    path = Path(settings.text(flag, given)).expanduser().resolve()
    if "://" in given or (path.exists() and not path.is_dir()):
        raise ConfigError(f"{flag} must be a folder on this machine, and {given} is not.")
    return path


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise ConfigError(f"Cannot listen on {host}, port {port}: {error.strerror}. Give another --port.") from None


def _run(arguments: argparse.Namespace) -> None:
    import uvicorn

    from roboshard.train.console.app import create_app

    stores = _local_folder("--stores", arguments.stores)
    runs = _local_folder("--runs", arguments.runs)
    host = settings.text("--host", arguments.host)
    listener = _listen(host, settings.integer(0, 65_535)("--port", arguments.port))
    port = listener.getsockname()[1]  # the one that was chosen, if --port is 0

    allowed_hosts = [host, *settings.names("--allow-host", arguments.allow_host)]
    if host in _ALL_INTERFACES:  # which is no address that a browser can open
        host = socket.gethostname()
        allowed_hosts.append(host)
    token = secrets.token_urlsafe(24)
    app = create_app(stores, runs, token, allowed_hosts)

    url_host = f"[{host}]" if ":" in host else host  # a URL has an IPv6 address in brackets
    print(f"http://{url_host}:{port}/?token={token}", flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="warning", proxy_headers=False, ws="none")).run([listener])


CONSOLE = Command(
    usage="[FLAG...]",
    description="""
        Serve a web page for reviewing episodes, and for starting and watching runs. It prints the address to open.
        Anyone who has the token in that address can build and train as you.
    """,
    examples=[Example("Look at what `roboshard demo` made.", "--stores roboshard-demo --runs roboshard-demo/runs")],
    declare=_declare,
    run=_run,
)
