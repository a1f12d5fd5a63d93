"""The gateway's process. It ends when its owner, whose process ID is its argument, has ended."""

import contextlib
import os
import shutil
import signal
import sys
import tempfile
import threading
import time

from .server import Server

_LONGEST_SOCKET_PATH = 100


def main() -> None:
    owner = int(sys.argv[1])
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # the owner's sockets, and its files' locks
    is_short = len(os.fsencode(tempfile.gettempdir())) + 32 < _LONGEST_SOCKET_PATH
    folder = tempfile.mkdtemp(prefix="dscheckpoint-", dir=None if is_short else "/tmp")
    path = os.path.join(folder, "socket")  # in a folder that only this user may enter
    server = Server(path)
    # A job that is told to stop still has a checkpoint to save.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    if os.fork():
        os.write(1, os.fsencode(path))
        os._exit(0)
    try:
        os.setsid()
        nowhere = os.open(os.devnull, os.O_RDWR)
        for stream in range(3):
            os.dup2(nowhere, stream)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with contextlib.suppress(OSError):
            while True:
                os.kill(owner, 0)
                time.sleep(0.2)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        server.abort_uploads()
        os._exit(0)
