"""Random histories of a mirrored run, under each naming: launches that resume and that do not, two
live jobs, kills during saves and uploads, and lost disks. The model knows each save's parent."""

import multiprocessing
import os
import random
import shutil
import signal
from pathlib import Path

import pytest

import dscheckpoint
from dscheckpoint import ExistsError, Manager, _native
from dscheckpoint._adapters.hugging_face.run import Run
from dscheckpoint._options import SaveOptions, pruning
from dscheckpoint._state.encode import Encoded

from ..support import CRAWL, exit_code, noise, started

pytestmark = pytest.mark.filterwarnings("ignore::dscheckpoint.CheckpointWarning")
KEEP_LAST = 2


class ManagerJob:
    def __init__(self, _):
        self.manager = Manager("run", KEEP_LAST, mirror="mirror", io=CRAWL)

    def resume(self):
        found = self.manager.restore_latest()
        self.manager.wait_for_mirror()
        return found and found[1]

    def save(self, step, state):
        self.manager.save(step, state)
        self.manager.wait_for_mirror()


class AdapterJob:
    """Makes the calls of the Trainer's and Accelerate's adapters, without a framework's cost."""

    def __init__(self, prefix):
        self.options = SaveOptions(overwrite=True, io=CRAWL)
        self.run = Run(
            Path("run").absolute(), prefix, self.options, KEEP_LAST, "mirror", pruning(None, None)
        )

    def resume(self):
        found = self.run.resume(dscheckpoint.load)
        self.run.finish_mirror()
        return found and dscheckpoint.load(found)

    def save(self, step, state):
        options = self.options.native()
        options.run = self.run.native.prepare(step)
        encoded = Encoded(state, None, dscheckpoint._ranks.group.ALONE, [])
        _native.save(encoded.contents, self.run.path_of(step), options)
        self.run.native.note_committed(None)
        self.run.send_to_mirror(step)
        self.run.native.delete_surplus()
        self.run.finish_mirror()


class Launch:
    def __init__(self, prefix, resumes):
        self.job = (ManagerJob if prefix == "step-" else AdapterJob)(prefix)
        state = self.job.resume() if resumes else None
        self.serial, self.step = (state["serial"], state["step"]) if state else (None, 0)
        self.has_saved = False

    def save(self, serial, step):
        self.job.save(step, {"serial": serial, "step": step, "w": noise(40_000, serial)})
        self.serial, self.step, self.has_saved = serial, step, True


def saves_in(place):
    """The serial of each complete save, with its path."""
    found = Manager(place).steps()
    assert {each.status for each in found} <= {"complete", "abandoned"}
    paths = [each.path for each in found if each.status == "complete"]
    return {dscheckpoint.load(path)["serial"]: path for path in paths}


class History:
    def __init__(self, seed, prefix):
        self.random, self.prefix = random.Random(seed), prefix
        self.parents = {}  # of each save that was begun, by its serial
        self.held = {"run": {}, "mirror": {}}
        self.writer = self.loser = None

    def ancestors(self, serial):
        while (serial := self.parents[serial]) is not None:
            yield serial

    def begin_save(self, launch):
        serial = len(self.parents)
        self.parents[serial] = launch.serial
        # A fresh launch starts at step 1, and so is never taken to continue the run.
        return serial, launch.step + (self.random.choice([0, 1, 1, 2]) if launch.step else 1)

    def launch(self):
        resumes = self.random.random() < 0.7 or not self.held["run"]
        launch = Launch(self.prefix, resumes)
        if resumes:
            assert launch.serial == max(self.held["run"] | self.held["mirror"], default=None)
        return launch

    def restart(self):
        launch = self.launch()
        self.writer, self.loser = launch, self.writer
        self.save()

    def save(self):
        if self.writer is None:
            return self.restart()
        serial, step = self.begin_save(self.writer)
        self.writer.save(serial, step)
        for place in self.held:
            found = saves_in(place)
            kept = [each for each in self.ancestors(serial) if each in found]
            assert serial in found
            assert sum(found[each].name.startswith(self.prefix) for each in kept) < KEEP_LAST

    def save_of_the_earlier_job(self):
        if self.loser:
            with pytest.raises(ExistsError, match="taken this run over"):
                self.loser.save(10**6, self.loser.step + 1)

    def kill(self):
        parent = multiprocessing.RawValue("q", -1)
        serial, delay = len(self.parents), self.random.uniform(0.001, 0.05)

        def save_until_killed():
            launch = self.launch()
            parent.value = -1 if launch.serial is None else launch.serial
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.setitimer(signal.ITIMER_REAL, delay)
            launch.save(*self.begin_save(launch))

        assert exit_code(started(save_until_killed)) in (0, -signal.SIGALRM)
        self.random.random()  # so that the next child chooses anew
        self.parents[serial] = None if parent.value < 0 else parent.value
        self.writer = self.loser = None

    def lose_the_disk(self):
        shutil.rmtree("run", ignore_errors=True)
        self.held["run"], self.writer, self.loser = {}, None, None

    def act(self):
        weights = {
            self.save: 8,
            self.restart: 3,
            self.save_of_the_earlier_job: 2,
            self.kill: 4,
            self.lose_the_disk: 1,
        }
        self.random.choices(list(weights), list(weights.values()))[0]()
        for place, before in self.held.items():
            self.held[place] = now = saves_in(place)
            replaceable = {each for serial in now for each in self.ancestors(serial)}
            assert before.keys() - now.keys() <= replaceable


@pytest.mark.parametrize("prefix", ["step-", "checkpoint-", "checkpoint_"])
@pytest.mark.parametrize("seed", range(int(os.environ.get("DSCHECKPOINT_HISTORIES", 2))))
def test_a_save_is_deleted_only_for_one_that_descends_from_it(seed, prefix, cli):
    history = History(seed, prefix)
    for _ in range(50):
        history.act()
    history.restart()
    latest = history.writer.serial
    for place in history.held:
        cli("gc", place, "--superseded")
        assert saves_in(place).keys() <= {latest, *history.ancestors(latest)}
    assert Launch(prefix, resumes=True).serial == latest
