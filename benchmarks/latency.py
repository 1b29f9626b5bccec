"""A loopback proxy that holds each request back, as a distant server would: latency.py PORT UPSTREAM_PORT SECONDS

It has one thread and splices answers inside the kernel, to take little of the cores that it shares with the reader.
"""

import contextlib
import fcntl
import os
import resource
import select
import socket
import sys
import time
from collections import deque

_PIPE = 1 << 20
_EVENTS = select.EPOLLIN | select.EPOLLOUT | select.EPOLLET


class Relay:
    """One connection. Requests are copied, so that they can be held; answers go through a pipe."""

    def __init__(self, client, upstream):
        self.client, self.server = client, socket.create_connection(("127.0.0.1", upstream))
        for end in (self.client, self.server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            end.setblocking(False)
        self.out, self.into = os.pipe()
        self.piped, self.closed = 0, False
        with contextlib.suppress(OSError):
            fcntl.fcntl(self.into, fcntl.F_SETPIPE_SZ, _PIPE)

    def answer(self):
        """Pass on all that the server has sent and the client has room for."""
        with contextlib.suppress(BlockingIOError):
            while True:
                self.piped = self.piped or os.splice(self.server.fileno(), self.into, _PIPE)
                if not self.piped:
                    raise ConnectionError
                self.piped -= os.splice(self.out, self.client.fileno(), self.piped)

    def request(self):
        """What the client has sent. It is a few hundred bytes, since only reads come this way."""
        if not (data := self.client.recv(1 << 16)):
            raise ConnectionError
        return data

    def close(self):
        self.closed = True
        self.client.close()
        self.server.close()
        os.close(self.out)
        os.close(self.into)


def serve(listener, upstream, delay):
    poll, relays, held = select.epoll(), {}, deque()
    poll.register(listener, select.EPOLLIN)
    while True:
        for descriptor, events in poll.poll(max(0, held[0][0] - time.monotonic()) if held else None):
            if descriptor == listener.fileno():
                relay = Relay(listener.accept()[0], upstream)
                for end in (relay.client, relay.server):
                    relays[end.fileno()] = relay
                    poll.register(end, _EVENTS)
            elif not (relay := relays[descriptor]).closed:
                try:
                    if descriptor == relay.client.fileno() and events & select.EPOLLIN:
                        held.append((time.monotonic() + delay, relay, relay.request()))
                    if descriptor == relay.server.fileno() or relay.piped:
                        relay.answer()
                except BlockingIOError:
                    pass
                except OSError:
                    relay.close()
        while held and held[0][0] <= time.monotonic():
            _, relay, request = held.popleft()
            with contextlib.suppress(OSError):  # the connection is over
                relay.server.sendall(request)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with socket.create_server(("127.0.0.1", int(sys.argv[1])), backlog=1024) as server:
        serve(server, int(sys.argv[2]), float(sys.argv[3]))
