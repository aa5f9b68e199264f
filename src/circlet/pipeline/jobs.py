"""Find the inputs, and validate all output paths before any work starts."""

import os
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from circlet.io import registry
from circlet.io.signal_file import report_note
from circlet.pipeline.result import prefix_errors
from circlet.utils.files import open_temporary_file

_SYSTEM_FILE_NAMES = ("Thumbs.db", "desktop.ini", "__MACOSX")


@dataclass(frozen=True)
class Job:
    """One input and its outputs.

    Attributes
    ----------
    relative_path : Path
        The input's path within the directory that was searched, or its file name.
    """

    input_path: Path
    relative_path: Path
    output_paths: tuple[Path, ...] = ()
    residual_path: Path | None = None

    def list_written_paths(self) -> tuple[Path, ...]:
        """Return the outputs, followed by the residual if there is one."""
        return self.output_paths if self.residual_path is None else (*self.output_paths, self.residual_path)

    def find_paired_file(self, path: Path) -> Path:
        """Return `path` or, if it is a directory, the file in it that has the input's name or stem."""
        if not is_plain_directory(path):
            return path
        same_name = path / self.relative_path
        if same_name.exists():
            return same_name
        siblings = sorted(same_name.parent.iterdir())
        return next((sibling for sibling in siblings if sibling.stem == same_name.stem), same_name)


def is_plain_directory(path: Path) -> bool:
    """Return whether `path` is a directory of files, as opposed to a file or a directory that stores one signal."""
    return path.is_dir() and not registry.is_signal_directory(path)


def is_single_input(inputs: Sequence[Path]) -> bool:
    """Return whether `inputs` name exactly one signal."""
    return len(inputs) == 1 and not is_plain_directory(inputs[0])


def find_inputs(inputs: Sequence[Path], excluded_directories: Sequence[Path] = ()) -> list[Job]:
    """Return a job without outputs for each distinct file in `inputs` or under a directory in `inputs`."""
    excluded = {directory.resolve() for directory in excluded_directories}
    job_by_path: dict[Path, Job] = {}
    for path in inputs:
        if is_plain_directory(path):
            jobs = [Job(file, file.relative_to(path)) for file in _list_signal_files(path, excluded)]
        else:
            jobs = [Job(path, Path(path.name or path.resolve().name))]
        for job in jobs:
            job_by_path.setdefault(job.input_path.resolve(), job)
    return list(job_by_path.values())


def plan_jobs(
    inputs: Sequence[Path],
    output: str,
    output_format: str | None = None,
    stem_suffixes: Sequence[str] = ("",),
    residual: str | None = None,
    default_format: str | None = None,
) -> list[Job]:
    """Assign outputs to each input, and reject collisions and unwritable destinations.

    Parameters
    ----------
    inputs : sequence of Path
        Files, and directories to search.
    output : str
        A file or a directory, as typed: a trailing separator marks a directory.
    output_format : str, optional
        The extension of the files in an output directory.
    stem_suffixes : sequence of str
        Each input has one output per item, which is appended to the output's stem.
    residual : str, optional
        A file or a directory, as for `output`.
    default_format : str, optional
        Used in an output directory if `output_format` is None; by default each input's own format.
    """
    output_location = _Location.from_argument(output, "-o", inputs, output_format or default_format)
    if output_location.is_file and output_format:
        raise ValueError(f"{output}: already has an extension; omit --format")
    output_format = output_format or default_format
    locations = [output_location]
    if residual is not None:
        locations.append(_Location.from_argument(residual, "--residual", inputs, output_format))
    jobs = []
    for job in find_inputs(inputs, [location.path for location in locations]):
        path, *residual_paths = (location.resolve_path(job, output_format) for location in locations)
        output_paths = tuple(_replace_suffix(path, stem_suffix + _get_suffix(path)) for stem_suffix in stem_suffixes)
        jobs.append(Job(job.input_path, job.relative_path, output_paths, *residual_paths))
    for path in jobs[0].list_written_paths():
        if _has_other_suffix(path, jobs[0].input_path) or output_format:
            with prefix_errors(path):
                registry.check_output_suffix(path)
    _check_collisions(jobs)
    for location in locations:
        location.check_writable()
    return jobs


def choose_output_suffix(input_path: Path, output_format: str | None) -> str:
    """Return the suffix of the output for `input_path`: that of `output_format`, or by default the input's."""
    if output_format:
        return f".{output_format.lstrip('.')}"
    return registry.get_output_suffix(input_path) if _get_suffix(input_path) else ""


def is_written(path: Path) -> bool:
    """Return whether an output exists at `path`. An empty directory is none."""
    return any(path.iterdir()) if path.is_dir() else path.exists()


def check_output_path(path: Path, force: bool, suffixes: Sequence[str] = ()) -> None:
    """Raise unless `path` can be written, has one of `suffixes` (if any), and is new or `force` is set."""
    if suffixes and path.suffix.lower() not in suffixes:
        raise ValueError(f"{path}: the extension must be {' or '.join(suffixes)}")
    is_free_for_series = path.is_dir() and not _get_suffix(path) and not is_written(path)
    if path.exists() and not (path.is_file() or is_free_for_series or registry.is_signal_directory(path)):
        raise ValueError(f"{path}: is a device or a directory of other files; choose another output")
    if is_written(path) and not force:
        raise ValueError(f"{path}: exists; pass --force to replace it, or choose another output")
    if path.exists() and not os.access(path, os.W_OK):
        raise ValueError(f"{path}: is read-only; change its permissions, or choose another output")
    _check_directory_writable(path.resolve().parent, path)


@contextmanager
def create_parent_directories(paths: Sequence[Path]) -> Iterator[None]:
    """Create the parent directories of `paths`, and on exit remove the new ones that are still empty."""
    new_directories = {parent for path in paths for parent in path.parents if not parent.exists()}
    try:
        for path in paths:
            path.parent.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        for directory in sorted(new_directories, reverse=True):
            with suppress(OSError):
                directory.rmdir()


@dataclass(frozen=True)
class _Location:
    """The value of an option that names one file, or a directory with a file per input."""

    path: Path
    is_file: bool

    @classmethod
    def from_argument(
        cls, argument: str, option: str, inputs: Sequence[Path], output_format: str | None
    ) -> "_Location":
        path = Path(argument)
        is_store = registry.get_suffix(path) == ".zarr"  # shell completion appends a separator to it too
        is_series = is_single_input(inputs) and inputs[0].is_dir() and not _get_suffix(inputs[0])
        if is_series and not output_format:  # the slices of a DICOM series go directly into the directory
            return cls(path, is_file=True)
        if not is_store and (argument.endswith(("/", os.sep)) or path.is_dir()):
            return cls(path, is_file=False)
        if is_single_input(inputs):
            return cls(path, is_file=bool(path.suffix))
        if registry.is_signal_file(path):
            raise ValueError(f"{path}: is one file, but there are several inputs; pass a directory to {option}")
        return cls(path, is_file=False)

    def resolve_path(self, job: Job, output_format: str | None) -> Path:
        if self.is_file:
            return self.path
        path = self.path / job.relative_path
        return _replace_suffix(path, choose_output_suffix(job.input_path, output_format))

    def check_writable(self) -> None:
        candidates = [self.path.parent] if self.is_file else [self.path, *self.path.parents]
        _check_directory_writable(next((path for path in candidates if path.exists()), candidates[0]), self.path)


def _get_suffix(path: Path) -> str:
    """Return the suffix of a known format in its original case, or "". DICOM names such as 1.2.840.5 have none."""
    if registry.get_format(path) is None:
        return ""
    return path.name[len(path.name) - len(registry.get_suffix(path)) :]


def _has_other_suffix(path: Path, input_path: Path) -> bool:
    """Return whether the output `path` asks for a conversion. DICOM is written under any name without a suffix."""
    if not _get_suffix(path) and (input_path.is_dir() or registry.is_dicom_file(input_path)):
        return False
    return registry.get_suffix(path) != registry.get_suffix(input_path)


def _replace_suffix(path: Path, suffix: str) -> Path:
    return path.with_name(path.name.removesuffix(_get_suffix(path)) + suffix)


def _check_directory_writable(directory: Path, output_path: Path) -> None:
    if not directory.is_dir():
        raise ValueError(f"{output_path}: there is no directory {directory}; create it, or choose another output")
    try:
        open_temporary_file(directory).close()
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(output_path)) from None


def _list_signal_files(directory: Path, excluded: set[Path]) -> list[Path]:
    all_paths = list(_walk_directory(directory, excluded))
    signal_paths = [
        path for path in all_paths if path.is_dir() or (registry.is_signal_file(path) and path.suffix.lower() != ".txt")
    ]
    if not signal_paths:
        raise ValueError(f"{directory}: contains no images, audio, video, arrays or tables; check the path")
    if skipped := sorted({*all_paths} - {*signal_paths}):
        remainder = f" and {len(skipped) - 1} more" if len(skipped) > 1 else ""
        report_note(f"{directory}: skipped {skipped[0].name}{remainder}")
    return signal_paths


def _walk_directory(directory: Path, excluded: set[Path]) -> Iterator[Path]:
    for path in sorted(directory.iterdir()):
        if path.name.startswith(".") or path.name in _SYSTEM_FILE_NAMES:
            continue
        if not is_plain_directory(path):
            yield path
        elif path.resolve() not in excluded and not path.is_symlink():
            yield from _walk_directory(path, excluded)


def _normalize_path(path: Path) -> str:
    """Return a key that is equal for paths that collide where case and Unicode composition are ignored."""
    return unicodedata.normalize("NFC", os.fspath(path.resolve())).casefold()


def _check_collisions(jobs: list[Job]) -> None:
    reader_by_key = {_normalize_path(job.input_path): job for job in jobs}
    writer_by_key: dict[str, Job] = {}
    for job in jobs:
        for path in job.list_written_paths():
            key = _normalize_path(path)
            if writer_by_key.get(key) is job:
                raise ValueError(f"{path}: is both the output and the residual; choose another --residual")
            if key in writer_by_key:
                raise ValueError(
                    f"{path}: {writer_by_key[key].input_path} and {job.input_path} would both be written there; "
                    "rename one, or process them separately"
                )
            if key in reader_by_key and (reader_by_key[key] is not job or path == job.residual_path):
                raise ValueError(f"{path}: is an input, and would be replaced; choose another output")
            writer_by_key[key] = job
