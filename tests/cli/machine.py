"""Real hostile conditions for one child process: small mounts, limits, refused system calls."""

import contextlib
import ctypes
import errno
import functools
import mmap
import os
import platform
import resource
import shutil
import struct
import subprocess
from pathlib import Path

import pytest

from .program import WINE, Program, needs_linux

NOBODY = 65534
IO_URING_SETUP = 425
SYSTEM_CALLS = {
    "x86_64": {
        "chmod": [90, 91, 268, 452],
        "ftruncate": [77],
        "fallocate": [285],
        "rename": [82, 264, 316],
        "exclusive rename": [316],
        "link": [86, 265],
        "flock": [73],
        "fsync": [74, 75],
        "io_uring": [IO_URING_SETUP],
    },
    "aarch64": {
        "chmod": [52, 53, 452],
        "ftruncate": [46],
        "fallocate": [47],
        "rename": [38, 276],
        "exclusive rename": [276],
        "link": [37],
        "flock": [32],
        "fsync": [82, 83],
        "io_uring": [IO_URING_SETUP],
    },
}
libc = ctypes.CDLL(None, use_errno=True)


def refusing(*calls, code=errno.EOPNOTSUPP):
    """Options for a run in which seccomp fails `calls` with `code`."""
    needs_linux()
    if platform.machine() not in SYSTEM_CALLS:
        pytest.skip(f"no table of system calls for {platform.machine()}")
    load_number, jump_if_equal, give_back = 0x20, 0x15, 0x06
    fail_with, allow = 0x00050000, 0x7FFF0000
    instruction = struct.Struct("HBBI")
    rules = instruction.pack(load_number, 0, 0, 0)
    for call in calls:
        for number in SYSTEM_CALLS[platform.machine()][call]:
            rules += instruction.pack(jump_if_equal, 0, 1, number)
            rules += instruction.pack(give_back, 0, 0, fail_with | code)
    rules += instruction.pack(give_back, 0, 0, allow)

    def install():
        set_no_new_privileges, set_seccomp, filter_mode = 38, 22, 2
        memory = ctypes.create_string_buffer(rules)
        program = struct.pack("HP", len(rules) // instruction.size, ctypes.addressof(memory))
        zeros = [ctypes.c_ulong(0)] * 3
        if libc.prctl(set_no_new_privileges, ctypes.c_ulong(1), *zeros) or libc.prctl(
            set_seccomp, ctypes.c_ulong(filter_mode), program
        ):
            raise OSError(ctypes.get_errno(), "prctl")

    try:
        subprocess.run(["true"], preexec_fn=install, check=True)
    except subprocess.SubprocessError:
        pytest.skip("seccomp filters cannot be installed here")
    return {"preexec_fn": install}


def limited(kind, value):
    """Options for a run under a resource limit."""
    needs_linux()
    return {"preexec_fn": lambda: resource.setrlimit(kind, (value, value))}


def unprivileged(cli):
    """A Program and its options, for a user whom permissions and limits bind.

    That user may not reach the current folder from above, so paths must be relative to it.
    """
    needs_linux()
    if os.geteuid() != 0:
        return cli, {}
    shutil.copy(cli.binary, "dscheckpoint")
    try:
        for path in [Path("."), *Path(".").rglob("*")]:
            os.chown(path, NOBODY, NOBODY)
    except OSError as error:
        pytest.skip(f"cannot act as another user: {error}")
    return Program("./dscheckpoint"), {"user": NOBODY, "group": NOBODY, "extra_groups": []}


@functools.cache
def has_io_uring():
    descriptor = libc.syscall(IO_URING_SETUP, 1, ctypes.create_string_buffer(120))
    if descriptor >= 0:
        os.close(descriptor)
    return descriptor >= 0


def has_direct_io(folder):
    probe = Path(folder, "direct-probe")
    try:
        with open(os.open(probe, os.O_WRONLY | os.O_CREAT | os.O_DIRECT), "wb", 0) as file:
            file.write(mmap.mmap(-1, 4096))
        return True
    except OSError:
        return False
    finally:
        probe.unlink(missing_ok=True)


@contextlib.contextmanager
def mounted(kind, size_bytes, scratch):
    """Yields the root of a new tmpfs, ramfs or ext4.

    It lives in the mount namespace of a process that ends with this one, so it cannot be left over.
    """
    point, image = scratch / kind, scratch / "disk.img"
    point.mkdir()
    source = ["-t", kind, "-o", f"size={size_bytes}", "none"]
    if kind == "ext4":
        with open(image, "wb") as file:
            file.truncate(size_bytes)
        path = {"PATH": os.environ["PATH"] + ":/sbin"}  # which only root has by default
        subprocess.run(["mkfs.ext4", "-q", "-b", "4096", "-m", "0", image], check=True, env=path)
        source = ["-o", "loop", image]
    script = 'mount "$@" && echo ready && exec cat'
    command = ["unshare", "-m" if os.geteuid() == 0 else "-rm", "sh", "-c", script, "sh"]
    if WINE:  # its server cannot follow a path into another namespace
        script = 'mount "$@" && echo ready && cat && for point; do :; done && umount -l "$point"'
        command = ["sh", "-c", script, "sh"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    try:
        with subprocess.Popen([*command, *source, point], text=True, **pipes) as holder:
            if holder.stdout.readline() != "ready\n":
                pytest.skip(f"cannot mount {kind}: {holder.stderr.read().strip()}")
            yield point if WINE else Path(f"/proc/{holder.pid}/root{point.resolve()}")
    finally:
        image.unlink(missing_ok=True)
