"""The experiments of the two papers that circlet is built on, with their baselines."""

from collections.abc import Iterable
from importlib import import_module
from pathlib import Path

EXPERIMENTS = ("sizes", "smallest", "rounding", "inpainting", "products", "solvers", "mixtures")
DEFAULT_OUTPUT_DIRECTORY = Path("build/papers")


def run(
    data_directory: Path,
    quick: bool,
    experiments: Iterable[str] = EXPERIMENTS,
    output_directory: Path = DEFAULT_OUTPUT_DIRECTORY,
) -> None:
    """Print each experiment's tables, and write its plots to `output_directory`."""
    from benchmarks.papers.study import Study

    output_directory.mkdir(parents=True, exist_ok=True)
    for name in experiments:
        import_module(f"{__name__}.{name}").run(Study(data_directory, quick, output_directory))
