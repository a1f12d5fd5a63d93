"""Runs the binary, and holds every run to the promises that all commands share."""

import errno
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

DAMAGED, USAGE, INCOMPLETE, IO = 1, 2, 3, 4
TIMEOUT_SECONDS = 600

# With a Windows program, tests/scripts/windows.sh names the Wine that runs it.
WINE = os.environ.get("DSCHECKPOINT_WINE")
WIN32_CODES = {errno.ENOENT: 2, errno.ENOSPC: 112}

# One small transfer at a time.
CRAWL = ["--block-size", "4K", "--queue-depth", "1", "--threads", "1"]

# A child's peak memory starts at its parent's, so a fresh, small process has to be the parent.
MEASURE = """
import os, sys
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(status, usage.ru_maxrss * 1024)
"""


def needs_linux():
    if WINE:
        pytest.skip("only for the Linux program")


def os_code(code):
    """What the program under test reports where Linux has the errno `code`."""
    return WIN32_CODES[code] if WINE else code


def with_slashes(fields):
    if isinstance(fields.get("path"), str):
        fields["path"] = fields["path"].replace("\\", "/")
    return fields


def read_report(stdout, exit_code):
    report = json.loads(stdout.decode(), object_hook=with_slashes if WINE else None)
    assert report["exit_code"] == exit_code
    assert report["ok"] is (exit_code == 0)
    assert (report["error"] is None) == (report["faults"] == []) == report["ok"]
    return report


def open_paths(process):
    try:
        return [os.readlink(link) for link in Path(f"/proc/{process.pid}/fd").iterdir()]
    except FileNotFoundError:
        return []


class Program:
    def __init__(self, binary):
        self.binary = binary
        self.started = []

    def start(self, *arguments, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        launcher = [WINE] if Path(self.binary).suffix == ".exe" else []
        self.started.append(subprocess.Popen([*launcher, self.binary, *arguments], **options))
        return self.started[-1]

    def kill_started(self):
        for process in self.started:
            with process:
                process.kill()

    def run(self, *arguments, **options):
        process = self.start(*arguments, **options)
        stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
        self.started.remove(process)
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)

    def finish(self, process):
        """The report of a run that was started with --json."""
        stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
        assert process.returncode >= 0, stderr
        return read_report(stdout, process.returncode)

    def report(self, command, *arguments, **options):
        result = self.run(command, "--json", *arguments, **options)
        assert result.returncode >= 0, result.stderr
        return read_report(result.stdout, result.returncode)

    def ok(self, *arguments, **options):
        report = self.report(*arguments, **options)
        assert report["ok"], report["error"]["message"]
        return report

    def fails(self, exit_code, *arguments, **options):
        report = self.report(*arguments, **options)
        assert report["exit_code"] == exit_code, report["error"]
        return report["error"]

    def frozen(self, command, *arguments, **options):
        """Starts a run, and stops it with SIGSTOP while it has a shard open. A save also looks
        into the shards that it replaces, before and after its own, and those do not count."""

        def counts(shard):
            marker = Path(shard).with_name(f"{Path(shard).name[:32]}.pending")
            return command != "save" or marker.exists()

        process = self.start(command, "--json", *arguments, **options)
        while True:
            time.sleep(0.001)
            assert process.poll() is None, f"it ended too early: {process.communicate()}"
            process.send_signal(signal.SIGSTOP)
            os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            if any(path.endswith(".shard") and counts(path) for path in open_paths(process)):
                return process
            process.send_signal(signal.SIGCONT)

    def thaw(self, process):
        process.send_signal(signal.SIGCONT)
        return self.finish(process)

    def peak_bytes(self, *arguments):
        """The peak memory of a run that succeeds."""
        needs_linux()
        command = [sys.executable, "-S", "-c", MEASURE, self.binary, *arguments, "--quiet"]
        status, peak_bytes = subprocess.check_output(command).split()
        assert int(status) == 0
        return int(peak_bytes)
