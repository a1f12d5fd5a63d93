"""A run that two clients share."""

import contextlib
import os

import pytest

import dscheckpoint

from .support import SAVING, number_of, state_of, wait_until


def manager(root, **options):
    return dscheckpoint.Manager(root / "run", **SAVING, **options)


def latest(root):
    with manager(root) as run:
        found = run.restore_latest()
    assert found is None or found[0] == number_of(found[1])
    return found and found[0]


def steps_in(views):
    return sorted(int(name[5:]) for name in os.listdir(views.server / "run") if name[:5] == "step-")


def test_a_job_resumes_from_the_latest_step_on_whichever_client(views):
    assert latest(views.a) is latest(views.b) is None
    for launch, root in enumerate([views.a, views.b, views.a]):
        with manager(root, keep_last=2, incremental=True) as run:
            found = run.restore_latest()
            assert (found[0] if found else 0) == 2 * launch
            run.save(2 * launch + 1, state_of(2 * launch + 1))
            run.save_async(2 * launch + 2, state_of(2 * launch + 2))
        assert latest(views.a) == latest(views.b) == 2 * launch + 2


@pytest.mark.filterwarnings("ignore:saving step 3")
def test_a_launch_on_the_other_client_takes_the_run_over(views):
    with manager(views.a, keep_last=1) as first, manager(views.b, keep_last=1) as second:
        first.save(1, state_of(1))
        assert second.restore_latest()[0] == 1
        first.save(2, state_of(2))
        second.save(3, state_of(3))
        with pytest.raises(dscheckpoint.ExistsError, match="taken this run over"):
            first.save(4, state_of(4))
        second.save(5, state_of(5))
    assert latest(views.a) == latest(views.b) == 5


@pytest.mark.filterwarnings("ignore::dscheckpoint.CheckpointWarning")
def test_a_step_that_the_other_client_set_aside_is_not_taken_for_its_successor(views):
    with manager(views.a) as run:
        run.save(1, state_of(7))
    assert number_of(dscheckpoint.load(views.b / "run/step-00000001")) == 7
    with manager(views.a) as run:
        run.save(1, state_of(1))
    assert number_of(dscheckpoint.load(views.b / "run/step-00000001")) == 1


@pytest.mark.parametrize("reader", ["a", "b"])
def test_a_reader_beside_a_rotating_run_always_finds_a_step(views, start, cli, reader):
    def train():
        with manager(views.a, keep_last=1) as run:
            for step in range(1, 6):
                run.save(step, state_of(step))

    writer, steps = start(train), []
    wait_until(lambda: any(views.server.glob("run/*/manifest.json")) or not writer.is_running())
    while writer.is_running():
        with contextlib.suppress(dscheckpoint.IncompleteError):
            steps.append(latest(getattr(views, reader)))
    writer.result()
    assert None not in steps
    assert steps == sorted(steps)
    assert latest(views.b) == 5
    wait_until(lambda: cli.ok("gc", views.b / "run") and steps_in(views) == [5])


def arrive_just_after_a_look(views, made):
    """Moves a folder into view right after client b has missed it, and returns its name.

    NFS 3 tells changes apart by the time of their folder, so this tries for one that leaves it the
    same. A server with a fine clock never allows that, and the last try then has to do.
    """
    for attempt in range(200):
        name = f"try-{attempt}"
        os.utime(views.server)
        os.listdir(views.b)
        before = os.stat(views.server).st_ctime_ns
        assert not os.path.exists(views.b / name)
        made = made.rename(views.server / name)
        if os.stat(views.b).st_ctime_ns == before == os.stat(views.server).st_ctime_ns:
            break
    return name


@pytest.mark.parametrize("call", ["resume", "load"])
def test_a_folder_that_a_client_has_just_missed_is_found(views, call):
    with manager(views.server / "made") as run:
        run.save(1, state_of(1))
    arrived = views.b / arrive_just_after_a_look(views, views.server / "made")
    if call == "resume":
        assert latest(arrived) == 1
    else:
        assert number_of(dscheckpoint.load(arrived / "run/step-00000001")) == 1
