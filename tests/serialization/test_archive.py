import dataclasses
import io
import json
import zipfile

import numpy as np
import pytest
from numpy.lib import format as npy

import circlet
from circlet.serialization import archive as archive_module
from circlet.serialization.archive import read_model
from circlet.serialization.checkpoint import Checkpoint
from circlet.serialization.kinds import find_schema
from circlet.serialization.pretrained import list_pretrained_names, load_pretrained

ROWS = np.random.default_rng(0).normal(size=(200, 16)).cumsum(axis=1)


@pytest.fixture
def model_path(tmp_path):
    mixture = circlet.CirculantMixture(3, (4, 4), mean="free", density=0.3, max_iter=3, random_state=0).fit(ROWS)
    circlet.save(mixture, tmp_path / "model.npz")
    return tmp_path / "model.npz"


def assert_models_equal(a, b):
    np.testing.assert_equal(dataclasses.asdict(a), dataclasses.asdict(b))


def rewrite_archive(path, change):
    with np.load(path) as archive:
        arrays = dict(archive)
    header = json.loads(arrays["header"].tobytes())
    change(header, arrays)
    np.savez(path, **arrays | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)})


@pytest.mark.parametrize("options", [{}, {"mean": "free", "boundary": "reflect"}, {"density": np.float64(0.2)}])
def test_load_restores_mixture_parameters_and_state(tmp_path, options):
    mixture = circlet.CirculantMixture(3, (4, 4), max_iter=7, random_state=1, **options).fit(ROWS)
    circlet.save(mixture, tmp_path / "no suffix")
    loaded = circlet.load(tmp_path / "no suffix")
    assert loaded.get_params() == mixture.get_params()
    assert_models_equal(loaded.model_, mixture.model_)
    assert_models_equal(loaded.partial_fit(ROWS[:50]).model_, mixture.partial_fit(ROWS[:50]).model_)


def test_load_reads_big_endian_arrays(model_path):
    expected = read_model(model_path)
    rewrite_archive(
        model_path, lambda _, arrays: arrays.update({k: v.astype(v.dtype.newbyteorder(">")) for k, v in arrays.items()})
    )
    assert_models_equal(read_model(model_path), expected)


def test_save_failure_keeps_existing_file(model_path, monkeypatch):
    def raise_disk_full(file, **arrays):
        file.write(b"PK")
        raise OSError(28, "No space left on device")

    before = model_path.read_bytes()
    monkeypatch.setattr(np, "savez_compressed", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        circlet.save(circlet.load(model_path), model_path)
    assert [path.read_bytes() for path in model_path.parent.iterdir()] == [before]


@pytest.mark.parametrize(("model", "message"), [(circlet.CirculantMixture(), "not fitted"), (ROWS, "cannot hold")])
def test_save_rejects_unfitted_and_foreign_objects(tmp_path, model, message):
    with pytest.raises(ValueError, match=message):
        circlet.save(model, tmp_path / "model.npz")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header, _: header.update(version=2), "newer circlet: it has format version 2"),
        (lambda header, _: header["model"].update(kind="lattice"), "newer circlet.*'lattice'"),
        (lambda header, _: header["model"]["fields"].update(skew=1), "newer circlet.*'skew'"),
        (lambda header, _: header["model"]["fields"].update(patch_shape=[10**6] * 2), "smaller patches"),
        (lambda header, _: header["model"]["fields"].update(floors={"array": "weights"}), "damaged"),
        (lambda _, arrays: arrays.update(weights=np.array([None] * 3)), "plain numbers"),
        (lambda _, arrays: arrays.update(values=arrays["values"] * np.nan), "must be finite"),
        (lambda _, arrays: arrays.update(kept=arrays["kept"] + 100), "must contain unsigned bin indices"),
    ],
)
def test_load_rejects_newer_and_inconsistent_files(model_path, change, message):
    rewrite_archive(model_path, change)
    with pytest.raises(ValueError, match=f"model.npz .*{message}"):
        circlet.load(model_path)


def test_load_rejects_other_files(tmp_path):
    np.savez(tmp_path / "arrays.npz", x=ROWS)
    (tmp_path / "empty.npz").touch()
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match="not a circlet model"):
            circlet.load(path)


def test_load_checks_sizes_before_allocating(model_path, monkeypatch):
    rewrite_archive(model_path, lambda _, arrays: arrays.pop("weights"))
    npy.write_array_header_1_0(
        header_bytes := io.BytesIO(), {"descr": "<f8", "fortran_order": False, "shape": (10**13,)}
    )
    with zipfile.ZipFile(model_path, "a") as archive:
        archive.writestr("weights.npy", header_bytes.getvalue())
    with pytest.raises(ValueError, match="declared size"):
        circlet.load(model_path)
    monkeypatch.setattr(archive_module, "MAX_BYTES", 1000)
    with pytest.raises(ValueError, match="limit"):
        circlet.load(model_path)


def read_model_or_error(path):
    try:
        return read_model(path), ""
    except ValueError as error:
        return None, str(error)


def test_load_corrupt_bytes_gives_same_model_or_error(model_path, rng):
    original_bytes = model_path.read_bytes()
    expected = read_model(model_path)
    for trial in range(600):
        offset = rng.integers(len(original_bytes))
        n = rng.integers(1, 9)
        middle = [
            b"",
            rng.bytes(n),
            bytes([original_bytes[offset] ^ 1 << n - 1]) + original_bytes[offset + 1 : offset + n],
        ][trial % 3]
        model_path.write_bytes(original_bytes[:offset] + middle + (original_bytes[offset + n :] if trial % 6 else b""))
        model, message = read_model_or_error(model_path)
        if model is None:
            assert message.startswith(str(model_path))
            assert message.isprintable()
        else:
            assert_models_equal(model, expected)


def test_load_altered_fields_gives_valid_model_or_error(model_path, rng):
    original_bytes = model_path.read_bytes()
    names = find_schema(read_model(model_path)).list_fields()
    for name in names:
        for value in (None, -1, 2.5, "\x1b[0m\n", [], [3, "a"], {}, {"array": "header"}, {"array": "extra"}):
            model_path.write_bytes(original_bytes)
            extra = rng.integers(0, 3, rng.integers(1, 4, rng.integers(3))).astype(rng.choice(["u2", "f4", "?"]))
            rewrite_archive(
                model_path,
                lambda h, a, n=name, v=value, o=extra: (h["model"]["fields"].update({n: v}), a.update(extra=o)),
            )
            model, message = read_model_or_error(model_path)
            assert message.isprintable()
            assert model is None or np.isfinite(circlet.load(model_path).score(ROWS))


def test_load_pretrained_opens_all_and_rejects_unknown_name():
    assert all(dataclasses.is_dataclass(load_pretrained(name)) for name in list_pretrained_names())
    with pytest.raises(ValueError, match=r"'picture'.*'\.\./other'"):
        load_pretrained("../other")


@pytest.mark.parametrize("random_state", [0, None])
def test_checkpoint_resumes_interrupted_fit(tmp_path, monkeypatch, random_state):
    def interrupt_fourth_save(self, state):
        iteration_counts.append(len(state.history))
        save(self, state)
        if len(iteration_counts) == 4:
            raise KeyboardInterrupt

    iteration_counts = []
    save = Checkpoint.save
    path = tmp_path / "run.checkpoint"
    mixture = circlet.CirculantMixture(3, (3, 3), max_iter=6, tol=0, random_state=random_state)
    monkeypatch.setattr(Checkpoint, "save", interrupt_fourth_save)
    with pytest.raises(KeyboardInterrupt):
        mixture.fit_signals(ROWS, checkpoint=path)
    with pytest.raises(ValueError, match="other data or settings"):
        mixture.fit_signals(ROWS[::-1], checkpoint=path)
    with pytest.raises(ValueError, match="unfinished run"):
        circlet.load(path)
    resumed = mixture.fit_signals(ROWS, checkpoint=path).model_
    assert iteration_counts == [0, 1, 2, 3, 3, 4, 5, 6]
    assert not path.exists()
    if random_state is not None:
        assert_models_equal(resumed, mixture.fit_signals(ROWS).model_)


def test_checkpoint_never_overwrites_model(model_path):
    with pytest.raises(ValueError, match="is a model, not a checkpoint"):
        circlet.CirculantMixture(1, (3, 3)).fit_signals(ROWS, checkpoint=model_path)
    assert circlet.load(model_path).n_components == 3
