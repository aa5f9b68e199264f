"""Convert trained weights to a model file: ``python -m training.speech.export WEIGHTS.npz MODEL.npz``."""

import argparse
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from circlet.cascade.speech_model import WIDTH, AffineLayer, RecurrentBlock, SpeechHead, SpeechModel
from circlet.serialization.archive import write_model


def convert_weights(weights: Mapping[str, np.ndarray]) -> SpeechModel:
    """Return the model that has the `weights` of a `SpeechNetwork`, which are keyed by their PyTorch names."""

    def convert_convolution(name: str) -> AffineLayer:
        kernel = weights[f"{name}.weight"].reshape(WIDTH, WIDTH, 3)
        return AffineLayer(kernel.transpose(2, 1, 0).reshape(-1, WIDTH), weights[f"{name}.bias"])

    def convert_linear(name: str, suffix: str = "") -> AffineLayer:
        return AffineLayer(weights[f"{name}.weight{suffix}"].T, weights[f"{name}.bias{suffix}"])

    def convert_block(name: str) -> RecurrentBlock:
        return RecurrentBlock(
            convert_convolution(f"{name}.convolution"),
            convert_linear(f"{name}.full_band", "_ih_l0"),
            convert_linear(f"{name}.full_band", "_hh_l0"),
            convert_linear(f"{name}.expansion"),
            convert_linear(f"{name}.sub_band", "_ih_l0"),
            convert_linear(f"{name}.sub_band", "_hh_l0"),
            weights[f"{name}.projection.weight"].T,
        )

    def convert_head(name: str) -> SpeechHead:
        return SpeechHead(
            convert_block(f"{name}.block"),
            convert_convolution(f"{name}.decoder"),
            weights[f"{name}.skip.weight"].T,
            convert_linear(f"{name}.output"),
            convert_linear(f"{name}.classifier"),
        )

    return SpeechModel(
        convert_convolution("embedding"), convert_block("trunk"), convert_head("file_head"), convert_head("stream_head")
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", type=Path)
    parser.add_argument("model", type=Path)
    arguments = parser.parse_args()
    half_precision = {name: values.astype(np.float16) for name, values in np.load(arguments.weights).items()}
    write_model(convert_weights(half_precision), arguments.model)
