"""A random history of a run folder in which every launch resumes, checked against a model of what
it must hold. test_run_model.py has the histories that branch."""

import multiprocessing
import os
import random
import shutil
import signal
import time
import uuid
import warnings
from dataclasses import dataclass
from pathlib import Path

import pytest

import dscheckpoint
from dscheckpoint import Manager

from ..support import CRAWL, exit_code, noise, started

ROOT = Path("run")
SUFFIXES = [".tmp", ".pending", ".dead", ".spare", "-00000.shard", "-00000.parity", ".txt"]


def state_of(step, serial):
    return {"step": step, "serial": serial, "w": noise(20_000, serial)}


def serial_in(step, state):
    assert state["step"] == step and bytes(state["w"]) == bytes(noise(20_000, state["serial"]))
    return state["serial"]


def folder_of(step):
    return ROOT / f"step-{step:08}"


@dataclass
class Saved:
    serial: int
    metric: float | None
    linked: bool = False


def read_until_told(committed, paused, reads):
    """Each read must give the step that was the latest when it began, or a later one."""
    warnings.simplefilter("ignore")
    reader = Manager(ROOT)
    while (at_least := committed.value) >= 0:
        with paused:
            found = reader.restore_latest()
        assert at_least == 0 or serial_in(*found) >= at_least
        reads.value += 1
        time.sleep(0.001)


class History:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.steps = {}  # of the run, in the order of their saves
        self.copies = set()
        self.files = {}  # the user's, and None for each of their folders
        self.serial = 0
        self.committed = multiprocessing.RawValue("q", 0)
        self.paused = multiprocessing.Lock()
        self.restart()

    def restart(self):
        self.rules = {
            "keep_last": self.random.choice([1, 1, 2, 3, 40]),
            "keep_every": self.random.choice([None, 7]),
            "keep_best": self.random.choice([0, 1, 2]),
        }
        self.manager = Manager(ROOT, incremental=self.random.random() < 0.3, **self.rules)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self.manager.restore_latest()

    def kept_by_rules(self):
        own = {step: saved for step, saved in self.steps.items() if not saved.linked}
        scored = [step for step in own if own[step].metric is not None]
        best = sorted(scored, key=lambda step: own[step].metric)[: self.rules["keep_best"]]
        every = self.rules["keep_every"]
        return {
            *list(own)[-self.rules["keep_last"] :],
            *best,
            *(step for step in own if every and step % every == 0),
            *(self.steps.keys() - own.keys()),
        }

    def next_save(self):
        last = next(reversed(self.steps), 0)
        step = self.random.choices(
            [last + self.random.randint(1, 3), last, self.random.randint(0, last)], [8, 2, 1]
        )[0]
        while step in self.copies or (step in self.steps and self.steps[step].linked):
            step += 1
        self.serial += 1
        return step, self.random.choice([None, self.random.random()])

    def note_commit(self, step, metric):
        earlier = self.steps.pop(step, Saved(0, None))
        self.steps[step] = Saved(self.serial, earlier.metric if metric is None else metric)
        self.committed.value = self.serial

    def note_deletions(self):
        gone = {step for step in self.steps if not (folder_of(step) / "manifest.json").exists()}
        assert not gone & self.kept_by_rules()
        self.steps = {step: saved for step, saved in self.steps.items() if step not in gone}

    def save(self):
        step, metric = self.next_save()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            if self.random.random() < 0.5:
                self.manager.save(step, state_of(step, self.serial), metric=metric)
            else:
                self.manager.save_async(step, state_of(step, self.serial), metric=metric).wait()
        assert all("higher step" in str(each.message) for each in caught)
        self.note_commit(step, metric)
        self.note_deletions()
        assert self.steps.keys() == self.kept_by_rules()

    def kill(self):
        step, metric = self.next_save()

        def save_until_killed():
            warnings.simplefilter("ignore")
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            manager = Manager(ROOT, io=CRAWL, **self.rules)
            manager.restore_latest()
            signal.setitimer(signal.ITIMER_REAL, delay)
            manager.save(step, state, metric=metric)

        state, delay = state_of(step, self.serial), self.random.uniform(0.001, 0.03)
        code = exit_code(started(save_until_killed))
        assert code in (0, -signal.SIGALRM)
        self.files.pop(folder_of(step), None)  # as in act(), even if the save was not committed
        there = (folder_of(step) / "manifest.json").exists()
        if there and dscheckpoint.load(folder_of(step))["serial"] == self.serial:
            self.note_commit(step, metric)
            self.note_deletions()
        else:
            assert code != 0
        self.restart()

    def add_users_file(self):
        step = self.random.choice([*self.steps, self.random.randint(0, 99)])
        if not folder_of(step).exists():
            if not any(ROOT.glob(f"*-{step}.tombstone")):  # of a removal that was killed
                folder_of(step).mkdir(parents=True)
                self.files[folder_of(step)] = None
            return
        name = uuid.UUID(int=self.random.getrandbits(128), version=4).hex
        path = folder_of(step) / (name + self.random.choice(SUFFIXES))
        self.files[path] = self.random.choice([b"", b"mine"])
        path.write_bytes(self.files[path])

    def link(self):
        own = [step for step, saved in self.steps.items() if not saved.linked]
        if not own or self.random.random() < 0.5:
            return
        step = self.random.choice([own[-1], self.random.choice(own)])
        with self.paused:
            os.symlink(folder_of(step).rename(f"moved-{step}").absolute(), folder_of(step))
        self.steps[step].linked = True

    def copy(self):
        step = self.random.randint(0, 99)
        if self.steps and not folder_of(step).exists():
            shutil.copytree(folder_of(self.random.choice(list(self.steps))), "copying")
            os.rename("copying", folder_of(step))
            self.copies.add(step)

    def check(self):
        for path, content in self.files.items():
            assert path.is_dir() if content is None else path.read_bytes() == content
        for step in self.copies:
            assert (folder_of(step) / "manifest.json").exists()
        listed = [info for info in self.manager.steps() if info.status != "abandoned"]
        assert {info.status for info in listed} <= {"complete"}
        assert [(info.step, info.metric) for info in listed if info.step not in self.copies] == [
            (step, saved.metric) for step, saved in self.steps.items()
        ]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            found = Manager(ROOT).restore_latest()
        if not self.steps:
            assert found is None
            return
        latest = next(reversed(self.steps))
        assert found[0] == latest and serial_in(*found) == self.steps[latest].serial
        highest = max(self.steps.keys() | self.copies)
        if highest > latest:
            assert any(f"passing over step {highest}" in str(each.message) for each in caught)
        elif len(listed) == len(self.manager.steps()):
            assert not caught

    def act(self):
        weights = {
            self.save: 12,
            self.kill: 3,
            self.restart: 1,
            self.add_users_file: 2,
            self.link: 1,
            self.copy: 1,
        }
        self.random.choices(list(weights), list(weights.values()))[0]()
        # A folder that the run has saved into is the run's to remove.
        for step in self.steps:
            if self.files.get(folder_of(step), b"") is None:
                del self.files[folder_of(step)]
        self.check()


@pytest.mark.parametrize("seed", range(int(os.environ.get("DSCHECKPOINT_HISTORIES", 4))))
def test_the_folder_holds_what_the_model_says(seed, cli):
    history = History(seed)
    history.save()
    reads = multiprocessing.RawValue("q", 0)
    reader = started(read_until_told, history.committed, history.paused, reads)
    try:
        for _ in range(120):
            history.act()
    finally:
        history.committed.value = -1
        assert exit_code(reader) == 0
    assert reads.value > 0
    cli("gc", "run")
    history.check()
    assert {info.status for info in history.manager.steps()} == {"complete"}
    for step, saved in history.steps.items():
        assert serial_in(step, dscheckpoint.load(folder_of(step))) == saved.serial
