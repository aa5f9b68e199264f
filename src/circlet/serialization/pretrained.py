"""The pretrained models that are bundled with circlet."""

from functools import cache
from pathlib import Path
from typing import Any

from circlet.serialization.archive import read_model
from circlet.utils.validation import check_choice

WEIGHTS_DIRECTORY = Path(__file__).with_name("weights")


def list_pretrained_names() -> list[str]:
    """Return the names that `load_pretrained` accepts."""
    return sorted(path.stem for path in WEIGHTS_DIRECTORY.glob("*.npz"))


@cache
def load_pretrained(name: str) -> Any:
    """Return the dataclass of a pretrained model. All callers share it, so its arrays must not be modified."""
    check_choice(name, "the name of a pretrained model", list_pretrained_names())
    return read_model(WEIGHTS_DIRECTORY / f"{name}.npz")
