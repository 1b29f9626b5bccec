"""A loopback proxy that holds each request back, as a distant server would: latency.py PORT UPSTREAM_PORT SECONDS

Answers are spliced inside the kernel, so that the proxy takes little of the cores that it shares with the reader.
"""

import contextlib
import fcntl
import os
import socket
import sys
import threading
import time


def requests(client, server, delay):
    with contextlib.suppress(OSError):
        while data := client.recv(1 << 16):
            time.sleep(delay)
            server.sendall(data)
    with contextlib.suppress(OSError):
        server.shutdown(socket.SHUT_RDWR)


def relay(client, upstream, delay):
    out, into = os.pipe()
    with client, socket.create_connection(("127.0.0.1", upstream)) as server, open(out, "rb"), open(into, "wb"):
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):
            fcntl.fcntl(into, fcntl.F_SETPIPE_SZ, 1 << 20)
        sender = threading.Thread(target=requests, args=(client, server, delay), daemon=True)
        sender.start()
        with contextlib.suppress(OSError):
            while count := os.splice(server.fileno(), into, 1 << 20):
                while count:
                    count -= os.splice(out, client.fileno(), count)
            client.shutdown(socket.SHUT_RDWR)
        sender.join()


if __name__ == "__main__":
    port, upstream, delay = int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])
    with socket.create_server(("127.0.0.1", port), backlog=1024) as listener:
        while True:
            threading.Thread(target=relay, args=(listener.accept()[0], upstream, delay), daemon=True).start()
