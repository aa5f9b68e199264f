"""Reproduce the papers' experiments, or some of them."""

import argparse
from pathlib import Path

from benchmarks.papers import DEFAULT_OUTPUT_DIRECTORY, EXPERIMENTS, run

parser = argparse.ArgumentParser("python -m benchmarks.papers", description=__doc__)
parser.add_argument("data", type=Path, help="the directory that contains images/ and audio/")
parser.add_argument("--only", nargs="+", choices=EXPERIMENTS, default=EXPERIMENTS, help="default: all")
parser.add_argument("--quick", action="store_true", help="one seed, less data and fewer sizes")
parser.add_argument(
    "-o",
    "--output",
    type=Path,
    default=DEFAULT_OUTPUT_DIRECTORY,
    help="the directory for plots; default: %(default)s",
)

if __name__ == "__main__":
    arguments = parser.parse_args()
    run(arguments.data, arguments.quick, arguments.only, arguments.output)
