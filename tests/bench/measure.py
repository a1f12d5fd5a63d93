"""Taking turns, timing, and medians of ratios."""

import ctypes
import gc
import mmap
import os
import random
import shutil
import time
from statistics import median


def files_of(path):
    return [each for each in path.rglob("*") if each.is_file()] if path.is_dir() else [path]


def sync_one(path):
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def sync(path):
    """What a tool that does not sync leaves to its caller: its files, and their names."""
    for each in {*files_of(path), path, path.parent}:
        sync_one(each)


def evict(path):
    for each in files_of(path):
        descriptor = os.open(each, os.O_RDONLY)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)


def remove(path):
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
    os.sync()


def wake_memory(size_bytes):
    """A hypervisor may take back pages that lie free, and charge their next user for that."""
    ctypes.CDLL(None).malloc_trim(0)  # so that new tensors get new pages, as in a new process
    with mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(len(range(0, size_bytes, mmap.PAGESIZE)))


def timed(work, wake_bytes=0, collect=True):
    """Returns the seconds and the result, so that freeing the result is not timed."""
    if collect:
        gc.collect()
    if wake_bytes:
        wake_memory(wake_bytes)
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def reading(path, read, expected, *, cold=True):
    """A contender that reads what is at `path`. `expected(result)` says whether that is right."""
    size_bytes = sum(each.stat().st_size for each in files_of(path))

    def contend():
        evict(path) if cold else warm(path)
        seconds, result = timed(lambda: read(path), 2 * size_bytes)
        if not expected(result):
            raise RuntimeError(f"{path} did not come back as it was saved")
        return {"load": seconds}

    return contend


def warm(path):
    for each in files_of(path):
        with each.open("rb", buffering=0) as file:
            while file.read(1 << 24):
                pass


def counted(seconds, key, work):
    """`work`, made to add the processor time of each call to seconds[key]."""

    def run(*arguments):
        start = time.process_time()
        result = work(*arguments)
        seconds.setdefault(key, []).append(time.process_time() - start)
        return result

    return run


def show_busy(times, processor):
    """Near 1, the cores are the limit and not the storage."""
    cores = len(os.sched_getaffinity(0))
    for key, used in processor.items():
        shares = [each / cores / wall for each, wall in zip(used, times[key], strict=True)]
        show(f"share of the cores that is busy: {', '.join(key)}", shares)


def take_turns(contenders, rounds):
    """Each contender returns {measure: seconds}. The result maps (contender, measure) to a list."""
    times = {}
    chance = random.Random(0)
    for _ in range(rounds):
        # A step pays for what the one before has left, so none may always follow the same one.
        for name in chance.sample(list(contenders), len(contenders)):
            for measure, seconds in contenders[name]().items():
                times.setdefault((name, measure), []).append(seconds)
    return times


def ratios(times, ours, theirs):
    """How many times faster `ours` was, round by round."""
    return [other / own for own, other in zip(times[ours], times[theirs], strict=True)]


def show_rates(title, times, size_bytes):
    print(f"\n## {title} ({size_bytes / 1e9:.2f} GB)")
    rates = {key: size_bytes / median(seconds) / 1e6 for key, seconds in times.items()}
    for (name, measure), rate in sorted(rates.items(), key=lambda item: item[0][::-1]):
        print(f"{measure:>12} {name:<24} {median(times[name, measure]):7.3f} s {rate:8.0f} MB/s")
    return rates


def show(label, values, at_least=None, at_most=None):
    middle = median(values)
    verdict = ""
    if at_least is not None:
        verdict = f"target >= {at_least}: {'met' if middle >= at_least else 'MISSED'}"
    if at_most is not None:
        verdict = f"target <= {at_most}: {'met' if middle <= at_most else 'MISSED'}"
    print(
        f"{label:<56} {middle:8.3f}  ({min(values):.3f} to {max(values):.3f})  {verdict}",
        flush=True,
    )
