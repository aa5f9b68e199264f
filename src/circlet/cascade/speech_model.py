"""The speech model: a dual-path recurrent network that predicts a complex filter per band, and the kind of content.

Frames last 32 ms and overlap by half at every sample rate, so the lowest `BIN_COUNT` bins always reach 8 kHz. They are
pooled into bands, and four bands make a token of `WIDTH` values. A causal trunk feeds two heads: a causal one for
streams, and one for files that runs backward in time.

References
----------
Rong et al., "GTCRN: a speech enhancement model requiring ultralow computational resources", ICASSP 2024.
Hao, Su, Horaud and Li, "FullSubNet: a full-band and sub-band fusion model for real-time single-channel speech
enhancement", ICASSP 2021.
Mack and Habets, "Deep filtering: signal extraction and reconstruction using complex time-frequency filters", 2020.
"""

from dataclasses import dataclass

from circlet.cascade.audio_model import check_weights
from circlet.data.metadata import TrainingMetadata
from circlet.utils.types import FloatArray, Shape

HOP_MULTIPLE = 4  # of the base hop
BIN_COUNT = 256
NARROW_BAND_COUNT = 96  # of one bin each, up to 3 kHz
WIDE_BAND_BINS = 5
BAND_COUNT = 128
BAND_VALUES = 8  # the features of a band, and the coefficients of its filter
TOKEN_COUNT = 32
WIDTH = 32
FULL_BAND_WIDTH = 96
FULL_BAND_INPUTS = 8  # the first channels of each token
FULL_BAND_OUTPUTS = 16  # added to the last channels of each token
LEVEL_DECAY = 0.99  # per frame, of the running means that normalize the features
POWER_FLOOR = 1e-7  # relative to the running level

# The lag of a filter's second neighboring frame; the first has lag 1.
FILE_LAG = -1
STREAM_LAG = 2

# Indices of the class logits.
HAS_SPEECH = 0
HAS_MUSIC = 1
HAS_STEADY_NOISE = 2
HAS_NOISE = 3  # of any kind, given that the content is speech
CLASS_COUNT = 4


@dataclass(frozen=True, eq=False)
class AffineLayer:
    """The map ``inputs @ weights + bias``. A convolution has the inputs of three tokens, and a bias per token."""

    weights: FloatArray
    bias: FloatArray

    def check_shape(self, name: str, n_inputs: int, bias_shape: Shape) -> None:
        """Raise ValueError that names the layer unless it is finite and has this shape."""
        arrays = {f"{name}.weights": self.weights, f"{name}.bias": self.bias}
        check_weights(arrays, dict(zip(arrays, [(n_inputs, bias_shape[-1]), bias_shape], strict=True)))


@dataclass(frozen=True, eq=False)
class RecurrentBlock:
    """A convolution over tokens, a full-band GRU, and a sub-band GRU that all tokens share. Each is residual.

    A GRU has one layer for its input and one for its state, each with the reset, update and candidate gates in turn.
    """

    convolution: AffineLayer
    full_band_input: AffineLayer
    full_band_state: AffineLayer
    expansion: AffineLayer
    sub_band_input: AffineLayer
    sub_band_state: AffineLayer
    projection: FloatArray

    def __post_init__(self) -> None:
        self.convolution.check_shape("convolution", 3 * WIDTH, (TOKEN_COUNT, WIDTH))
        self.full_band_input.check_shape("full_band_input", TOKEN_COUNT * FULL_BAND_INPUTS, (3 * FULL_BAND_WIDTH,))
        self.full_band_state.check_shape("full_band_state", FULL_BAND_WIDTH, (3 * FULL_BAND_WIDTH,))
        self.expansion.check_shape("expansion", FULL_BAND_WIDTH, (TOKEN_COUNT * FULL_BAND_OUTPUTS,))
        self.sub_band_input.check_shape("sub_band_input", WIDTH, (3 * WIDTH,))
        self.sub_band_state.check_shape("sub_band_state", WIDTH, (3 * WIDTH,))
        check_weights({"projection": self.projection}, {"projection": (WIDTH, WIDTH)})


@dataclass(frozen=True, eq=False)
class SpeechHead:
    """A recurrent block, and a decoder of filter coefficients and class logits. `skip` reads the input features."""

    block: RecurrentBlock
    decoder: AffineLayer
    skip: FloatArray
    output: AffineLayer
    classifier: AffineLayer

    def __post_init__(self) -> None:
        self.decoder.check_shape("decoder", 3 * WIDTH, (TOKEN_COUNT, WIDTH))
        self.classifier.check_shape("classifier", 2 * FULL_BAND_WIDTH + WIDTH, (CLASS_COUNT,))
        check_weights({"skip": self.skip}, {"skip": (WIDTH, WIDTH)})


@dataclass(frozen=True, eq=False)
class SpeechModel:
    """The network. Each head has a filter for speech; a second filter of `stream_head` removes steady noise only."""

    embedding: AffineLayer
    trunk: RecurrentBlock
    file_head: SpeechHead
    stream_head: SpeechHead

    def __post_init__(self) -> None:
        self.embedding.check_shape("embedding", 3 * WIDTH, (TOKEN_COUNT, WIDTH))
        self.file_head.output.check_shape("file_head.output", WIDTH, (WIDTH,))
        self.stream_head.output.check_shape("stream_head.output", WIDTH, (2 * WIDTH,))

    @property
    def origin(self) -> TrainingMetadata:
        """Empty metadata: the model applies at any sample rate, scale and channel count."""
        return TrainingMetadata()
