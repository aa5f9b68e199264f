"""Skip the doctests of modules whose optional dependency is missing, and add the option --skipped-only."""

import ast
from functools import cache
from importlib.util import find_spec
from pathlib import Path

SOURCE_DIRECTORY = Path(__file__).parent / "src"
PASSED_KEY = "circlet/passed"
OPTIONAL_PACKAGES = "astropy av dask distributed magicgui napari nibabel pydicom qtpy rawpy superqt torch zarr".split()  # noqa: SIM905


def list_imports(path):
    """Yield the modules that the file at `path` imports at its top level."""
    statements = ast.parse(path.read_bytes()).body
    guarded = [node for statement in statements if isinstance(statement, ast.Try) for node in statement.body]
    for node in statements + guarded:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


@cache
def needs_missing_package(path):
    for module in list_imports(path):
        package = module.partition(".")[0]
        if package in OPTIONAL_PACKAGES and find_spec(package) is None:
            return True
        module_path = SOURCE_DIRECTORY.joinpath(*module.split(".")).with_suffix(".py")
        if module_path.exists() and needs_missing_package(module_path):
            return True
    return False


def pytest_ignore_collect(collection_path):
    if collection_path.suffix == ".py" and collection_path.is_relative_to(SOURCE_DIRECTORY):
        return needs_missing_package(collection_path) or None
    return None


def pytest_addoption(parser):
    parser.addoption("--skipped-only", action="store_true", help="deselect the tests that passed in the last run")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--skipped-only"):
        passed_ids = set(config.cache.get(PASSED_KEY, []))
        items[:] = [item for item in items if item.nodeid not in passed_ids]


def pytest_terminal_summary(terminalreporter, config):
    if hasattr(config, "cache") and not hasattr(config, "workerinput") and not config.getoption("--skipped-only"):
        config.cache.set(PASSED_KEY, [report.nodeid for report in terminalreporter.getreports("passed")])
