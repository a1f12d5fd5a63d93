"""Makes and mounts small, real file systems. Only what the machine cannot do is a skip."""

import os
import shutil
import socket
import subprocess
import time

import pytest

MIB = 1 << 20
TIMEOUT_SECONDS = 120
ENGLISH = os.environ | {"LC_ALL": "C"}


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    assert result.returncode == 0, f"{command}: {result.stdout}{result.stderr}"


def needs_device(path):
    try:
        os.close(os.open(path, os.O_RDWR))
    except OSError as error:
        pytest.skip(f"{path} cannot be opened: {error.strerror}")


def is_mounted(point):
    """Asks the kernel's table, since a crashed file system cannot be asked itself."""
    return subprocess.run(["findmnt", "--mountpoint", point], capture_output=True).returncode == 0


def wait_until(condition, what):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)


class Volume:
    """One file system.

    `root` and `other_root` are where two machines would see it: the same folder, unless it has
    two clients. `storage` is the folder in which to use up its space.
    """

    def __init__(self, scratch):
        self.scratch = scratch
        self.root = self.other_root = self.storage = scratch / "mount"
        self.root.mkdir()
        self.daemons = {}  # by mount point

    def create(self):
        raise NotImplementedError

    def mount(self):
        raise NotImplementedError

    def unmount(self):
        for point in {self.root, self.other_root}:
            if is_mounted(point):
                run("umount", point)
            if daemon := self.daemons.pop(point, None):
                daemon.wait(TIMEOUT_SECONDS)

    def remount(self):
        """Drops every cache, so that what is read next is what was stored."""
        self.unmount()
        self.mount()

    def destroy(self):
        self.unmount()

    def start_daemon(self, point, *command):
        """Runs a FUSE daemon in the foreground, so that unmount() can wait for its last write."""
        needs_device("/dev/fuse")
        daemon = self.daemons[point] = subprocess.Popen(command)
        wait_until(lambda: is_mounted(point) or daemon.poll() is not None, command[0])
        assert daemon.poll() is None, f"{command} ended with {daemon.returncode}"


class Disk(Volume):
    """A file system in a sparse image, which the kernel mounts through a loop device."""

    def __init__(self, scratch, mkfs, size_bytes=64 * MIB):
        super().__init__(scratch)
        self.image, self.mkfs, self.size_bytes = scratch / "disk.img", mkfs, size_bytes

    def create(self):
        with self.image.open("wb") as file:
            file.truncate(self.size_bytes)
        run(*self.mkfs.split(), self.image)

    def mount(self):
        needs_device("/dev/loop-control")
        command = ["mount", "-o", "loop", self.image, self.root]
        result = subprocess.run(command, capture_output=True, text=True, env=ENGLISH)
        if "unknown filesystem type" in result.stderr:
            pytest.skip(f"the kernel lacks this file system: {result.stderr.strip()}")
        assert result.returncode == 0, result.stderr

    def destroy(self):
        super().destroy()
        self.image.unlink(missing_ok=True)


class FuseDisk(Disk):
    """The same, mounted by a FUSE helper."""

    def __init__(self, scratch, mkfs, helper):
        super().__init__(scratch, mkfs)
        self.helper = helper

    def mount(self):
        needs_device("/dev/loop-control")
        needs_device("/dev/fuse")
        run("mount", "-t", self.helper, "-o", "loop", self.image, self.root)


class Remote(Volume):
    """A client of a folder that stands for the server's disk, and is small enough to fill."""

    def __init__(self, scratch, *options):
        super().__init__(scratch)
        self.options = options
        self.storage = scratch / "server"
        self.served = self.storage / "files"

    def create(self):
        self.storage.mkdir()
        run("mount", "-t", "tmpfs", "-o", f"size={128 * MIB}", "none", self.storage)
        self.served.mkdir()

    def destroy(self):
        super().destroy()
        if is_mounted(self.storage):
            run("umount", "--lazy", self.storage)


class Rclone(Remote):
    def mount(self, *more_options):
        settings = ["--config=", "--cache-dir", self.scratch / "cache", *self.options]
        command = ["rclone", "mount", *settings, *more_options, self.served, self.root]
        self.start_daemon(self.root, *command)

    def remount(self):
        """Also has rclone upload what it still holds in its cache, and then removes the cache."""
        self.unmount()
        cache = self.scratch / "cache"
        if cache.exists():
            self.mount("--vfs-write-back=0")  # it uploads them before the mount appears
            self.unmount()
            shutil.rmtree(cache)
        self.mount()


class Sshfs(Remote):
    """Two clients of one SFTP server. They talk to it over loopback, without SSH."""

    def __init__(self, scratch, *options):
        super().__init__(scratch, *options)
        self.other_root = scratch / "other-mount"
        self.other_root.mkdir()
        self.server = None

    def create(self):
        super().create()
        with socket.create_server(("127.0.0.1", 0)) as unused:
            self.port = unused.getsockname()[1]
        listen = f"TCP-LISTEN:{self.port},bind=127.0.0.1,reuseaddr,fork,nodelay"
        self.server = subprocess.Popen(["socat", listen, "EXEC:/usr/lib/openssh/sftp-server"])
        wait_until(self.is_listening, "socat")

    def is_listening(self):
        assert self.server.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def mount(self):
        options = ",".join([f"directport={self.port}", *self.options])
        for point in (self.root, self.other_root):
            self.start_daemon(
                point, "sshfs", "-f", "-o", options, f"127.0.0.1:{self.served}", point
            )

    def destroy(self):
        super().destroy()
        if self.server:
            self.server.terminate()
            self.server.wait()


# docs/platforms.md gives users these same options.
KINDS = {
    "ext4": lambda scratch: Disk(scratch, "mkfs.ext4 -q -b 4096 -m 0"),
    "xfs": lambda scratch: Disk(scratch, "mkfs.xfs -q", 300 * MIB),  # the least that it accepts
    "btrfs": lambda scratch: Disk(scratch, "mkfs.btrfs -q", 256 * MIB),
    "ntfs-3g": lambda scratch: FuseDisk(scratch, "mkfs.ntfs -q --fast --force", "ntfs-3g"),
    "exfat-fuse": lambda scratch: FuseDisk(scratch, "mkfs.exfat", "exfat-fuse"),
    "rclone": lambda scratch: Rclone(scratch, "--vfs-cache-mode=writes"),
    "rclone-uncached": lambda scratch: Rclone(scratch),
    "sshfs": lambda scratch: Sshfs(scratch, "dir_cache=no", "entry_timeout=0", "attr_timeout=0"),
    "sshfs-cached": lambda scratch: Sshfs(scratch),
}


def kinds_except(*excluded):
    """rclone without its cache takes writes only in order, so a test must ask for it by name."""
    return [kind for kind in KINDS if kind not in (*excluded, "rclone-uncached")]
