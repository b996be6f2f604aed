"""Run the measures that are named, or all, and print each with its ratio to a peer."""

import argparse
import os
from functools import partial

from tests.labs.isolation import isolate

isolate()
os.environ["AIRFLOW__LOGGING__LOGGING_LEVEL"] = "ERROR"

from benchmarks import arrays, growth, interfaces, latency, overhead, transfers, waiting  # noqa: E402
from benchmarks.rig import Rig  # noqa: E402

MEASURES = {
    "import": overhead.importing,
    "wrapper": overhead.wrapper,
    "noticed": latency.noticed,
    "transfers": transfers.transfers,
    "packed": arrays.packed,
    "crowd": overhead.crowd,
    "thousand": partial(waiting.one_triggerer, count=1000),
    "ten-thousand": partial(waiting.one_triggerer, count=10_000),
    "triggerer": waiting.real_triggerer,
    "growth": growth.growth,
    "tab": interfaces.tab,
    "commands": interfaces.commands,
    "success": latency.task_success,
    "waiting": waiting.hundred_waiting,
    "short": arrays.short_jobs,
}

parser = argparse.ArgumentParser(prog="benchmarks", description=__doc__)
parser.add_argument("measures", nargs="*", metavar="MEASURE", help=", ".join(MEASURES))
parser.add_argument("--scale", type=float, default=1, help="multiply the numbers of jobs and files by this")
options = parser.parse_args()
if unknown := set(options.measures) - MEASURES.keys():
    parser.error(f"no such measure: {', '.join(unknown)}")

with Rig(options.scale) as rig:
    for name in options.measures or MEASURES:
        print(f"\n{name} (load average {os.getloadavg()[0]:.1f})", flush=True)
        MEASURES[name](rig)
        rig.slurm.cancel_all()
