"""A relay on loopback that delays each request, as the way to a distant server does.

python link.py PORT SERVER_PORT SECONDS
"""

import contextlib
import os
import socket
import sys
import threading
import time

_REQUESTS = (b"GET /", b"PUT /", b"POST ", b"HEAD ", b"DELET")


def relay(source, sink, delay):
    """The bytes stay in the kernel, so that the relay takes little of the two cores."""
    out, into = os.pipe()
    with contextlib.suppress(OSError):
        while start := source.recv(5, socket.MSG_PEEK):
            if delay and start in _REQUESTS:
                time.sleep(delay)
            count = os.splice(source.fileno(), into, 1 << 20)
            while count:
                count -= os.splice(out, sink.fileno(), count)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
    os.close(out)
    os.close(into)


def serve(port, server_port, delay):
    with socket.create_server(("127.0.0.1", port), backlog=1024) as listener:
        while True:
            ends = listener.accept()[0], socket.create_connection(("127.0.0.1", server_port))
            for source, sink, wait in ((*ends, delay), (*ends[::-1], 0)):
                source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=relay, args=(source, sink, wait), daemon=True).start()


if __name__ == "__main__":
    serve(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
