"""Parsers of option values."""

import re

_TIME_PATTERN = r"(?:\d+:){0,2}(?:\d+\.?\d*|\.\d+)"
_MIN_BITRATE = 1000


def parse_numbers(text: str | None, option: str) -> list[float] | None:
    """Parse comma-separated numbers."""
    if text is None:
        return None
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise ValueError(f"{option} must be a number or comma-separated numbers, got {text!r}") from None


def parse_sigma(text: str | None) -> float | list[float] | None:
    """Parse one standard deviation, or one per channel."""
    sigmas = parse_numbers(text, "--sigma")
    return sigmas[0] if sigmas and len(sigmas) == 1 else sigmas


def parse_shape(text: str | None, option: str, n_axes: int | None = None) -> tuple[int, ...] | None:
    """Parse lengths such as 8x8. If `n_axes` is given, one length is repeated for each axis."""
    if text is None:
        return None
    lengths = tuple(map(int, re.split("[x,]", text))) if re.fullmatch(r"\d+([x,]\d+)*", text) else ()
    if not lengths or (n_axes is not None and len(lengths) not in (1, n_axes)):
        example = "x".join("8" * (n_axes or 2))
        raise ValueError(f"{option} must be one length, or one per axis as in {example}, got {text!r}")
    return lengths if n_axes is None else lengths * (n_axes // len(lengths))


def is_time_range(text: str) -> bool:
    """Return whether `text` has the form START-STOP."""
    return re.fullmatch(f"{_TIME_PATTERN}-{_TIME_PATTERN}", text.replace(" ", "")) is not None


def parse_time_range(text: str, option: str) -> tuple[float, float]:
    """Parse START-STOP, where each is a number or [hours:]minutes:seconds."""
    if not is_time_range(text):
        raise ValueError(f"{option} must be START-STOP, such as 1.5-1.52 or 2:01-2:01.5, got {text!r}")
    start, stop = map(_parse_time, text.replace(" ", "").split("-"))
    if start >= stop:
        raise ValueError(f"{option} must have START < STOP, got {text!r}")
    return start, stop


def parse_position(text: str | None) -> list[float] | None:
    """Parse a time, or comma-separated indices."""
    if text is None:
        return None
    if not re.fullmatch(f"{_TIME_PATTERN}(,{_TIME_PATTERN})*", text):
        raise ValueError(f"--preview-at must be a time such as 1:30, or indices such as 800,1200, got {text!r}")
    return [_parse_time(part) for part in text.split(",")]


def parse_bitrate(text: str | None) -> int | None:
    """Parse 192k, 192 or 192000 as 192,000 bits per second."""
    if text is None:
        return None
    match = re.fullmatch(r"([1-9]\d*(?:\.\d+)?)(k?)", text.lower())
    if match is None:
        raise ValueError(f"--bitrate must be in kbit/s, such as 192k, got {text!r}")
    value = float(match[1])
    return round(1000 * value if match[2] or value < _MIN_BITRATE else value)


def _parse_time(text: str) -> float:
    return sum(float(part) * 60**power for power, part in enumerate(reversed(text.split(":"))))
