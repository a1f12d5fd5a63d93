"""What parity adds to a save, and how long a repair takes."""

import os

import dscheckpoint
from cli.program import Program

from . import data
from .measure import counted, ratios, remove, show, show_busy, show_rates, take_turns, timed
from .peers import contender
from .suites import weights


def parity(folder, rounds):
    state = weights()
    processor = {}

    def saving(compress, share):
        def save(state, path):
            return dscheckpoint.save(state, path, compress=compress, parity=share)

        return contender(
            folder / "a", state, counted(processor, (f"{compress}, {share}", "save"), save)
        )

    contenders = {
        f"{compress}, {share}": saving(compress, share)
        for compress in ("auto", "none")
        for share in ("0%", "2%")
    }
    times = take_turns(contenders, 3 * rounds)  # the difference is small beside the noise
    show_rates("Parity on the bf16 weights", times, data.size_of(state))
    for compress in ("auto", "none"):
        slower = ratios(times, (f"{compress}, 0%", "save"), (f"{compress}, 2%", "save"))
        show(f"time with parity / without: {compress}", slower, at_most=1.18)
    show_busy(times, processor)

    dscheckpoint.save(state, folder / "a", parity="2%")
    program = Program(os.environ["DSCHECKPOINT_CLI"])
    seconds = []
    for turn in range(rounds):
        with next((folder / "a").glob("*.shard")).open("r+b") as shard:
            shard.seek((turn + 1) * 10**7)
            shard.write(bytes(8 << 20))
        seconds.append(timed(lambda: program.ok("repair", folder / "a"))[0])
    show("seconds to repair a zeroed run of 8 MiB", seconds)
    remove(folder / "a")


SUITES = {"parity": parity}
