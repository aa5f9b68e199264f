from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

import circlet
from circlet.cascade.context_descriptor import describe_image
from circlet.cascade.context_executor import execute_context_cascade
from circlet.cascade.context_model import (
    CONDITIONER_SHAPES,
    EMBEDDING_SIZE,
    EXPERT_COUNT,
    ContextArchitecture,
    ContextCascade,
)
from circlet.cascade.context_runner import ConditionedCascade
from circlet.serialization.pretrained import load_pretrained

# Sizes that are no multiples of a register tile, and both overlaps at each level.
ARCHITECTURE = ContextArchitecture(
    "PCDPBDCBUCUBPC", (5, 7, 9), ((6, 25, 7), (8, 13, 5)), ((4, 6, 3), (12, 26, 4), (16, 9, 2))
)


def draw_model(rng, architecture=ARCHITECTURE):
    return ContextCascade(
        architecture,
        tuple(rng.normal(0, 0.1, shape) for shape in CONDITIONER_SHAPES),
        rng.normal(0, 0.3, (EXPERT_COUNT, sum(architecture.matrix_sizes))),
        rng.normal(0, 0.2, (EMBEDDING_SIZE + 1, sum(architecture.vector_sizes))),
    )


def condition_model(model, plane_count):
    return ConditionedCascade.from_descriptor(
        model, describe_image(np.random.default_rng(0).normal(size=(plane_count, 1, 32, 32)))[0]
    )


@pytest.mark.parametrize("shape", [(1, 8, 8), (1, 24, 360), (3, 104, 40)])
def test_kernel_matches_reference(rng, shape):
    torch = pytest.importorskip("torch")
    from circlet.cascade.context_reference import run_context_cascade

    weights = condition_model(draw_model(rng), shape[0]).weights
    planes = rng.normal(0, 3, shape).astype(np.float32)
    tensors = [{name: torch.from_numpy(array).double() for name, array in layer.items()} for layer in weights]
    expected = run_context_cascade(ARCHITECTURE, tensors, torch.from_numpy(planes).double()[None])
    actual = execute_context_cascade(ARCHITECTURE, weights, planes, 1, predicts_error=True)
    for array, tensor in zip(actual, expected, strict=True):
        np.testing.assert_allclose(array, tensor[0], atol=2e-3 * float(tensor.std()))


def test_kernel_result_is_independent_of_threads_and_earlier_calls(rng):
    cascade = condition_model(draw_model(rng), 3)
    planes = rng.normal(0, 3, (3, 250, 270)).astype(np.float32)
    expected, _ = cascade.extract_noise(planes, 1)
    cascade.extract_noise(1e4 * planes[:, :77], 1)
    for n_jobs in (1, 2, 3):
        np.testing.assert_array_equal(cascade.extract_noise(planes, n_jobs)[0], expected)


@pytest.mark.parametrize("name", [None, "picture-blind", "picture-blind-fast"])
@pytest.mark.parametrize("plane_count", [1, 3])
def test_halo_contains_receptive_field(rng, name, plane_count):
    model = draw_model(rng) if name is None else load_pretrained(name)
    cascade = condition_model(model, plane_count)
    halo = model.architecture.compute_halo(plane_count > 1)
    planes = rng.normal(0, 3, (plane_count, 16, 224)).astype(np.float32)
    changed = planes.copy()
    changed[..., : 104 - halo] = changed[..., 112 + halo :] = 50
    expected, actual = (cascade.extract_noise(values, 1)[0][..., 104:112] for values in (planes, changed))
    np.testing.assert_array_equal(actual, expected)


def test_model_survives_save_and_load(rng, tmp_path):
    model = draw_model(rng)
    circlet.save(model, tmp_path / "model.npz")
    noisy = rng.normal(size=(40, 40))
    expected = circlet.denoise(noisy, model=model)
    np.testing.assert_array_equal(circlet.denoise(noisy, model=tmp_path / "model.npz"), expected)
    assert circlet.load(tmp_path / "model.npz").architecture == ARCHITECTURE


@pytest.mark.parametrize(
    "changes",
    [
        {"program": "PD"},
        {"program": "UD"},
        {"program": "PX"},
        {"widths": (5, 0, 9)},
        {"luma_banks": ((5, 8, 8), (8, 8, 8))},
    ],
)
def test_architecture_rejects_inconsistent_layers(changes):
    with pytest.raises(ValueError, match=r"program|widths|patch side"):
        replace(ARCHITECTURE, **changes)


def test_model_rejects_weights_of_another_shape(rng):
    model = draw_model(rng)
    with pytest.raises(ValueError, match="shape"):
        replace(model, matrices=model.matrices[:, 1:])


def test_descriptor_scale_equals_sigma_of_white_noise(rng):
    assert describe_image(rng.normal(100, 7, (1, 1, 256, 256)))[1] == pytest.approx(7, rel=0.03)


@pytest.mark.parametrize(("factor", "offset"), [(1e-30, 0), (1e30, 0), (3, 1e6)])
def test_descriptor_is_invariant_to_scale_and_offset(rng, factor, offset):
    planes = ndimage.gaussian_filter(rng.normal(size=(3, 2, 80, 90)), (0, 0, 1, 0.5))
    descriptor, scale, _ = describe_image(planes)
    changed_descriptor, changed_scale, _ = describe_image(factor * (planes + offset))
    np.testing.assert_allclose(changed_descriptor, descriptor, atol=1e-3)
    assert changed_scale / factor == pytest.approx(scale, rel=1e-4)
