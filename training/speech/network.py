"""The speech network in PyTorch. `circlet.cascade.speech_model` describes the architecture.

Tensors are time-major, (n_frames, batch, ...), so that the recurrent layers need no transposes.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

SAMPLE_RATE = 16_000
HOP_SIZE = 256
BIN_COUNT = 256  # without the Nyquist bin
NARROW_BAND_COUNT = 96
WIDE_BAND_BINS = 5
TOKEN_COUNT = 32
WIDTH = 32
FULL_BAND_WIDTH = 96
FULL_BAND_INPUTS = 8  # channels per token
FULL_BAND_OUTPUTS = 16
CLASS_COUNT = 4
LEVEL_DECAY = 0.99
POWER_FLOOR = 1e-7


def make_window(device: torch.device) -> Tensor:
    """Return the sine window of one frame."""
    return torch.sin((torch.arange(2 * HOP_SIZE, device=device) + 0.5) * (torch.pi / (2 * HOP_SIZE)))


def compute_stft(samples: Tensor) -> Tensor:
    """Return spectra (n_frames, batch, BIN_COUNT) of samples (batch, n). Unit white noise has unit power per bin."""
    frames = functional.pad(samples, (HOP_SIZE, HOP_SIZE)).unfold(1, 2 * HOP_SIZE, HOP_SIZE).transpose(0, 1)
    return torch.fft.rfft(frames * (make_window(samples.device) / HOP_SIZE**0.5))[..., :BIN_COUNT].contiguous()


def invert_stft(spectra: Tensor) -> Tensor:
    """Invert `compute_stft`."""
    frames = torch.fft.irfft(spectra, 2 * HOP_SIZE) * (make_window(spectra.device) * HOP_SIZE**0.5)
    return (frames[:-1, :, HOP_SIZE:] + frames[1:, :, :HOP_SIZE]).transpose(0, 1).flatten(1)


def compute_power(spectra: Tensor) -> Tensor:
    """Return the squared magnitudes."""
    return torch.view_as_real(spectra).square().sum(-1)


def shift_frames(values: Tensor, lag: int) -> Tensor:
    """Delay `values` by `lag` frames, with zero padding."""
    padding = torch.zeros_like(values[: abs(lag)])
    return torch.cat([padding, values[:-lag]] if lag > 0 else [values[-lag:], padding])


def shift_bins(values: Tensor, lag: int) -> Tensor:
    """Move `values` up by `lag` bins, with zero padding."""
    return shift_frames(values.movedim(-1, 0), lag).movedim(0, -1).contiguous()


def align_previous_frame(spectra: Tensor, lag: int) -> Tensor:
    """Return the frames `lag` earlier, in the phase that a tone at each bin's center has in the current frame."""
    signs = 1 - 2 * (torch.arange(BIN_COUNT, device=spectra.device) * lag % 2)
    return shift_frames(spectra, lag) * signs.float()


def pool_bands(values: Tensor) -> Tensor:
    """Average the last axis from bins to bands."""
    wide = values[..., NARROW_BAND_COUNT:].unflatten(-1, (-1, WIDE_BAND_BINS)).mean(-1)
    return torch.cat([values[..., :NARROW_BAND_COUNT], wide], -1)


def expand_bands(values: Tensor) -> Tensor:
    """Repeat the last axis from bands to bins."""
    narrow, wide = values.split([NARROW_BAND_COUNT, values.shape[-1] - NARROW_BAND_COUNT], -1)
    return torch.cat([narrow, wide[..., None].expand(*wide.shape, WIDE_BAND_BINS).flatten(-2)], -1)


def compute_running_mean(values: Tensor) -> Tensor:
    """Return the exponentially weighted mean of the frames so far."""
    index = torch.arange(len(values), device=values.device)
    weights = (math.log(LEVEL_DECAY) * (index[:, None] - index).clamp(min=0)).exp().tril()
    return ((weights / weights.sum(1, keepdim=True)) @ values.flatten(1)).view(values.shape)


def extract_features(spectra: Tensor) -> Tensor:
    """Return scale-invariant features, (n_frames, batch, TOKEN_COUNT, WIDTH): 8 for each of a token's 4 bands."""
    power = compute_power(spectra)
    inverse_level = 1 / (compute_running_mean(power.mean(-1, keepdim=True)) + 1e-30)
    relative = pool_bands(power) * inverse_level + POWER_FLOOR
    log_power = relative.log()
    features = [log_power / 4 + 0.8, (log_power - compute_running_mean(log_power)) / 2, relative**0.25 / 2]
    for position, neighbor in enumerate([align_previous_frame(spectra, 1), -shift_bins(spectra, 1)]):
        neighbor_power = pool_bands(compute_power(neighbor)) * inverse_level + POWER_FLOOR
        if position == 0:
            features.append((relative - neighbor_power) / (relative + neighbor_power))
        product = spectra * neighbor.conj()
        scale = inverse_level * (relative * neighbor_power).rsqrt()
        features += [pool_bands(product.real) * scale, pool_bands(product.imag) * scale]
    return torch.stack(features, -1).view(*spectra.shape[:2], TOKEN_COUNT, WIDTH)


def apply_filter(coefficients: Tensor, spectra: Tensor, second_lag: int) -> Tensor:
    """Filter each bin over its two neighboring bins, the previous frame and the frame `second_lag` earlier."""
    planes = coefficients.reshape(*spectra.shape[:2], -1, 8).permute(3, 0, 1, 2)
    logit, *taps = expand_bands(planes).unbind()
    below = shift_bins(spectra, 1)
    above = shift_bins(spectra, -1)
    previous = align_previous_frame(spectra, 1)
    second = align_previous_frame(spectra, second_lag)
    terms = [1j * spectra, previous, 1j * previous, second, 1j * second, below + above, 1j * (below - above)]
    real = spectra.real
    imaginary = spectra.imag
    for tap, term in zip(taps, terms, strict=True):
        real = torch.addcmul(real, tap, term.real)
        imaginary = torch.addcmul(imaginary, tap, term.imag)
    gain = logit.sigmoid()
    return torch.complex(gain * real, gain * imaginary)


def run_gru(gru: nn.GRU, inputs: Tensor, initial_state: Tensor) -> tuple[Tensor, Tensor]:
    """Run `gru` in cuDNN or, to train on the CPU, in Numba."""
    if inputs.is_cuda or not gru.training:
        return gru(inputs, initial_state)
    from training.speech import recurrence

    return recurrence.run_gru(gru, inputs, initial_state)


class TokenConvolution(nn.Module):
    """A convolution over three neighboring tokens, with one bias per token."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, 3 * WIDTH) / (3 * WIDTH) ** 0.5)
        self.bias = nn.Parameter(torch.zeros(TOKEN_COUNT, WIDTH))

    def forward(self, tokens: Tensor) -> Tensor:
        """Convolve tokens of shape (n_frames, batch, TOKEN_COUNT, WIDTH)."""
        output = functional.conv2d(tokens.permute(0, 3, 1, 2), self.weight.view(WIDTH, WIDTH, 1, 3), padding=(0, 1))
        return output.permute(0, 2, 3, 1) + self.bias


class RecurrentBlock(nn.Module):
    """A convolution over frequency, a full-band GRU, and a sub-band GRU that all tokens share."""

    def __init__(self) -> None:
        super().__init__()
        self.convolution = TokenConvolution()
        self.full_band = nn.GRU(TOKEN_COUNT * FULL_BAND_INPUTS, FULL_BAND_WIDTH)
        self.expansion = nn.Linear(FULL_BAND_WIDTH, TOKEN_COUNT * FULL_BAND_OUTPUTS)
        self.sub_band = nn.GRU(WIDTH, WIDTH)
        self.projection = nn.Linear(WIDTH, WIDTH, bias=False)
        self.final_states: list[Tensor] = []

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return the updated tokens and the full-band states.

        In training, every second example starts from the final state of the previous batch. This teaches the network
        to recover from an abrupt change of scene, and keeps its state stable over long recordings.
        """
        frame_count, batch_size = tokens.shape[:2]
        if not self.training or not self.final_states:
            sizes = (FULL_BAND_WIDTH, TOKEN_COUNT * WIDTH)
            initial_states = [tokens.new_zeros(1, batch_size, size) for size in sizes]
        else:
            is_carried = (torch.arange(batch_size, device=tokens.device) % 2)[:, None]
            initial_states = [state.roll(batch_size // 3, 1) * is_carried for state in self.final_states]
        tokens = tokens + self.convolution(tokens).relu()
        summary, full_state = run_gru(self.full_band, tokens[..., :FULL_BAND_INPUTS].flatten(2), initial_states[0])
        context = self.expansion(summary).unflatten(-1, (TOKEN_COUNT, FULL_BAND_OUTPUTS))
        tokens = tokens + functional.pad(context, (WIDTH - FULL_BAND_OUTPUTS, 0))
        local, sub_state = run_gru(
            self.sub_band, tokens.reshape(frame_count, -1, WIDTH), initial_states[1].view(1, -1, WIDTH)
        )
        if self.training:
            self.final_states = self.final_states or [torch.zeros_like(state) for state in initial_states]
            for target, state in zip(self.final_states, (full_state, sub_state), strict=True):
                target.copy_(state.detach().view(target.shape).nan_to_num())
        return tokens + self.projection(local).view(tokens.shape), summary


class Head(nn.Module):
    """A recurrent block, and a decoder of filter coefficients and class logits."""

    def __init__(self, filter_count: int) -> None:
        super().__init__()
        self.block = RecurrentBlock()
        self.decoder = TokenConvolution()
        self.skip = nn.Linear(WIDTH, WIDTH, bias=False)
        self.output = nn.Linear(WIDTH, filter_count * WIDTH)
        self.classifier = nn.Linear(2 * FULL_BAND_WIDTH + WIDTH, CLASS_COUNT)
        self.output.weight.data *= 0.05
        self.output.bias.data.zero_()

    def forward(self, tokens: Tensor, features: Tensor, trunk_summary: Tensor) -> tuple[Tensor, Tensor]:
        """Return the filter coefficients and the class logits."""
        tokens, summary = self.block(tokens)
        hidden = (self.decoder(tokens) + self.skip(features)).relu()
        return self.output(hidden), self.classifier(torch.cat([trunk_summary, summary, hidden.mean(2)], -1))


class SpeechNetwork(nn.Module):
    """A causal trunk, with a causal head for streams and an anticausal head for files."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = TokenConvolution()
        self.trunk = RecurrentBlock()
        self.stream_head = Head(filter_count=2)
        self.file_head = Head(filter_count=1)

    def forward(self, spectra: Tensor, speech_rows: slice, general_rows: slice) -> tuple[Tensor, Tensor, Tensor]:
        """Return the speech estimates, the general estimates and the class logits.

        The speech estimates of the file head and of the stream head are concatenated along the batch axis, and their
        logits are stacked. The general estimate, of the stream head only, is the input without its steady noise.
        """
        features = extract_features(spectra)
        tokens, summary = self.trunk(self.embedding(features).relu())
        stream_output, stream_logits = self.stream_head(tokens, features, summary)
        file_output, file_logits = self.file_head(tokens.flip(0), features.flip(0), summary.flip(0))
        speech_output, general_output = stream_output.chunk(2, -1)
        speech = [
            apply_filter(file_output[:, speech_rows].flip(0), spectra[:, speech_rows], -1),
            apply_filter(speech_output[:, speech_rows], spectra[:, speech_rows], 2),
        ]
        general = apply_filter(general_output[:, general_rows], spectra[:, general_rows], 2)
        return torch.cat(speech, 1), general, torch.stack([file_logits.flip(0), stream_logits])
