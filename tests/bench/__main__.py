"""Runs benchmark suites and prints their figures. Start it with tests/bench/run.sh."""

import argparse
import tempfile
from pathlib import Path

from . import (
    adapters,
    auditing,
    buckets,
    calls,
    converting,
    foreign,
    large_jobs,
    layouts,
    loaders,
    orbax,
    parity,
    ranks,
    reading,
    storage,
    suites,
    trainer,
)
from .suites import OURS

SUITES = {
    name: suite
    for module in (
        suites,
        loaders,
        reading,
        calls,
        converting,
        layouts,
        storage,
        parity,
        auditing,
        foreign,
        ranks,
        large_jobs,
        adapters,
        trainer,
        buckets,
        orbax,  # last, since JAX's threads would not survive the forks of the others
    )
    for name, suite in module.SUITES.items()
}


def draw(rates, path):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "chart"})
    figure, panels = plt.subplots(1, 2, figsize=(9, 2.8), layout="constrained")
    for panel, measure, title in zip(
        panels, ("save", "load"), ("Durable save, MB/s", "Cold load, MB/s"), strict=True
    ):
        bars = sorted((rate, name) for (name, kind), rate in rates.items() if kind == measure)
        colours = ["#1f6feb" if name == OURS else "#afb8c1" for _, name in bars]
        drawn = panel.barh([name for _, name in bars], [rate for rate, _ in bars], color=colours)
        panel.bar_label(drawn, fmt="%.0f", padding=3)
        panel.set(title=title, xticks=[])
        panel.margins(x=0.15)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(prog="tests/bench/run.sh")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}")
    parser.add_argument("--dir", default="/var/tmp", help="a folder on the disk to measure")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--chart", type=Path, help="where to draw the training suite's rates")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"there is no suite {min(unknown)}")
    for name in arguments.suites or [name for name in SUITES if name != "buckets"]:
        with tempfile.TemporaryDirectory(dir=arguments.dir) as folder:
            rates = SUITES[name](Path(folder), arguments.rounds)
        if rates and arguments.chart:
            draw(rates, arguments.chart)


if __name__ == "__main__":
    main()
