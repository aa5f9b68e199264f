"""The commands that restore any kind of signal."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from circlet.cli.options import BackendOptions, BatchOptions, Preset, Residual
from circlet.cli.parsing import is_time_range, parse_sigma, parse_time_range
from circlet.cli.reporter import Reporter

Sigma = Annotated[
    str | None,
    Option(
        metavar="S[,S...]",
        help="The noise's standard deviation, or one per channel: in stored values, or with full scale 1 for audio. "
        "[default: estimated]",
    ),
]


def denoise(
    options: BackendOptions,
    reporter: Reporter,
    strength: Annotated[
        float, Option(min=0, metavar="F", help="Scale the noise that is removed; 0 changes nothing.")
    ] = 1,
    sigma: Sigma = None,
    noise: Annotated[
        str | None,
        Option(metavar="FILE|START-STOP", help="A file, or a time range of the input, that contains only noise."),
    ] = None,
    gain: Annotated[
        float | None, Option(metavar="G", help="A calibrated sensor's stored values per photoelectron.")
    ] = None,
    read_noise: Annotated[
        float | None, Option(min=0, metavar="S", help="With --gain: the deviation without light, in stored values.")
    ] = None,
    black_level: Annotated[
        float | None, Option(metavar="B", help="With --gain: the mean value without light. [default: estimated]")
    ] = None,
    max_attenuation: Annotated[
        float | None, Option(min=0, metavar="DB", help="Attenuate the noise by at most this.")
    ] = None,
    streams: Annotated[Literal["all", "audio", "video"], Option(help="What to denoise in a video.")] = "all",
    residual: Residual = None,
) -> None:
    """Remove noise, and print its level."""
    from circlet.cli.batch import build_backend, build_read_options, run_batch
    from circlet.pipeline.sensor import SensorCalibration
    from circlet.pipeline.tasks.denoise import DenoiseTask

    if [sigma, noise, gain].count(None) < 2:
        raise ValueError("--sigma, --noise and --gain each describe the noise; pass one of them")
    if gain is None and (read_noise is not None or black_level is not None):
        raise ValueError("--read-noise and --black-level need --gain; for noise of constant variance, use --sigma")
    noise_sample: Path | tuple[float, float] | None = None
    if noise is not None:
        noise_sample = parse_time_range(noise, "--noise") if is_time_range(noise) else Path(noise)
    task = DenoiseTask(
        build_backend(options, reporter),
        sigma=parse_sigma(sigma),
        noise_sample=noise_sample,
        calibration=None if gain is None else SensorCalibration(gain, read_noise, black_level),
        strength=strength,
        max_attenuation_db=max_attenuation,
        read_options=build_read_options(options),
        streams=streams,
    )
    run_batch(task, options, reporter, residual)


def inpaint(
    options: BackendOptions,
    reporter: Reporter,
    mask: Annotated[
        Path | None, Option(metavar="FILE", help="Nonzero, or transparent, where samples are missing.")
    ] = None,
    invert_mask: Annotated[bool, Option("--invert-mask", help="The mask marks the known samples.")] = False,
    ranges: Annotated[
        list[str] | None,
        Option("--range", metavar="START-STOP", help="A time range to fill, such as 1.5-1.52. May be repeated."),
    ] = None,
    residual: Residual = None,
) -> None:
    """Fill scratches, holes, dropouts and empty cells.

    Empty cells, NaN and nodata are always filled. Without --mask, so are an image's transparent pixels.
    """
    from circlet.cli.batch import build_backend, run_batch
    from circlet.pipeline.tasks.inpaint import InpaintTask

    time_ranges = [parse_time_range(text, "--range") for text in ranges or []]
    run_batch(
        InpaintTask(build_backend(options, reporter), mask, invert_mask, time_ranges), options, reporter, residual
    )


def deblur(
    options: BackendOptions,
    reporter: Reporter,
    kernel: Annotated[
        Path | None, Option(metavar="FILE", help="The point spread function, as an array, an image or text.")
    ] = None,
    gaussian: Annotated[float | None, Option(metavar="SIGMA", help="A Gaussian blur of this deviation.")] = None,
    disc: Annotated[float | None, Option(metavar="RADIUS", help="A defocus blur of this radius in pixels.")] = None,
    sigma: Sigma = None,
    boundary: Annotated[Literal["unknown", "periodic"], Option(help="The boundary condition of the blur.")] = "unknown",
    nonnegative: Annotated[
        bool | None,
        Option("--nonnegative/--no-nonnegative", help="Keep the result at or above 0. [default: from the data]"),
    ] = None,
    trust_kernel: Annotated[
        bool, Option("--trust-kernel", help="Use the kernel as given, even if it is wider than the blur in the data.")
    ] = False,
    residual: Residual = None,
) -> None:
    """Remove blur. Without --kernel, --gaussian or --disc, it is estimated."""
    from circlet.cli.batch import build_backend, run_batch
    from circlet.pipeline.tasks.inverse import DeblurTask

    if [kernel, gaussian, disc].count(None) < 2:
        raise ValueError("--kernel, --gaussian and --disc each describe the blur; pass one of them")
    task = DeblurTask(
        build_backend(options, reporter),
        kernel,
        gaussian,
        disc,
        parse_sigma(sigma),
        boundary,
        nonnegative,
        trust_kernel,
    )
    run_batch(task, options, reporter, residual)


def upscale(
    options: BackendOptions,
    reporter: Reporter,
    factor: Annotated[float, Option(min=1, max=16, metavar="F", help="The scale factor along each axis.")] = 2,
) -> None:
    """Enlarge images and volumes."""
    from circlet.cli.batch import build_backend, run_batch
    from circlet.pipeline.tasks.inverse import UpscaleTask

    run_batch(UpscaleTask(build_backend(options, reporter), factor), options, reporter)


def demosaic(
    options: BatchOptions,
    reporter: Reporter,
    pattern: Annotated[
        str, Option(metavar="COLORS", help="The top left 2x2 filters, row by row. Camera RAW has its own.")
    ] = "RGGB",
    sigma: Sigma = None,
    preset: Preset = "best",
) -> None:
    """Reconstruct color from a Bayer mosaic, and remove its noise."""
    from circlet.cli.batch import run_batch
    from circlet.pipeline.backend import Backend
    from circlet.pipeline.tasks.inverse import DemosaicTask

    task = DemosaicTask(Backend(preset=preset, n_jobs=options.jobs), pattern.upper(), parse_sigma(sigma))
    run_batch(task, options, reporter)
