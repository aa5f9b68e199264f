"""Saving and loading models."""

from pkgutil import resolve_name
from typing import Any

from circlet.serialization.archive import PathLike, read_model_and_settings, write_model
from circlet.serialization.checkpoint import CheckpointRecord
from circlet.serialization.kinds import find_schema


def save(model: Any, path: PathLike) -> None:
    """Write a fitted model to a file, atomically.

    Parameters
    ----------
    model : fitted estimator or Cascade
    path : path
        Used as given; the usual suffix is ``.npz``. An existing file is replaced.

    Examples
    --------
    >>> import circlet, numpy as np, tempfile
    >>> mixture = circlet.CirculantMixture(2, random_state=0).fit(np.random.default_rng(0).normal(size=(100, 8)))
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     circlet.save(mixture, f"{directory}/model.npz")
    ...     circlet.load(f"{directory}/model.npz")
    CirculantMixture(n_components=2, random_state=0)
    """
    if not hasattr(model, "fit_signals"):
        write_model(model, path)
    elif hasattr(model, "model_"):
        write_model(model.model_, path, model._get_model_params())
    else:
        raise ValueError(f"this {type(model).__name__} is not fitted, so there is nothing to save; call fit first")


def load(path: PathLike) -> Any:
    """Read a model that `save` or ``circlet learn`` wrote. No code in the file is executed.

    Parameters
    ----------
    path : path

    Returns
    -------
    model
        A fitted estimator for a dictionary or a mixture; otherwise the model itself, such as a Cascade.

    Raises
    ------
    ValueError
        If the file is damaged, is not a model, or comes from a newer circlet.
    """
    model, settings = read_model_and_settings(path)
    if isinstance(model, CheckpointRecord):
        raise ValueError(f"{path} is the checkpoint of an unfinished run; repeat that run to finish it")
    schema = find_schema(model)
    if schema is None or schema.estimator_path is None:
        return model
    estimator = resolve_name(schema.estimator_path).from_model(model)
    return estimator.set_params(**{name: settings[name] for name in estimator.get_params() if name in settings})
