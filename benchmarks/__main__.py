"""Time and score circlet beside its peers, and print the results as Markdown tables."""

import argparse
from importlib import import_module
from pathlib import Path

TOPICS = (
    "images",
    "inverse",
    "audio",
    "repair",
    "dictionary",
    "mixture",
    "anomalies",
    "commands",
    "video",
    "scale",
    "papers",
)

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("data", type=Path, help="the directory that holds images/, audio/ and so on")
parser.add_argument("topics", nargs="*", default=TOPICS, metavar="topic", help=f"of {', '.join(TOPICS)}; default: all")
parser.add_argument("--quick", action="store_true", help="smaller inputs and fewer repeats")

if __name__ == "__main__":
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.topics) - set(TOPICS):
        parser.error(f"no such topic: {', '.join(sorted(unknown))}")
    for topic in arguments.topics:
        print(f"\n## {topic}", flush=True)
        import_module(f"benchmarks.{topic}").run(arguments.data, arguments.quick)
