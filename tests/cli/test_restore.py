from pathlib import Path

import numpy as np
import pytest
import soundfile
import tifffile
from PIL import Image
from scipy import ndimage, sparse

import circlet


def read_image(name):
    return np.asarray(Image.open(name), float)


def compute_snr(clean, estimate):
    return 10 * np.log10(np.sum(clean**2) / np.sum((clean - estimate) ** 2))


def test_denoise_reports_noise_and_psnr(run_cli, clean_image):
    fields = run_cli("denoise noisy.png -o out.png --reference clean.png --json").fields
    assert fields["sigma"] == pytest.approx(circlet.estimate_noise(np.asarray(Image.open("noisy.png"))).level)
    assert fields["psnr"] == pytest.approx(10 * np.log10(255**2 / np.mean((read_image("out.png") - clean_image) ** 2)))
    assert fields["psnr"] > fields["psnr_before"] + 4
    assert "noise" in run_cli("denoise noisy.png -o again.png").stdout


def test_denoise_matches_library_function(run_cli, photograph):
    Image.fromarray(photograph).save("in.png")
    run_cli("denoise in.png -o out.npy --sigma 5,10,20 --preset fast")
    expected = circlet.denoise(photograph, sigma=[5, 10, 20], channel_axis=-1, preset="fast")
    np.testing.assert_allclose(np.load("out.npy"), expected, atol=1e-3)


def test_denoise_processes_time_points_independently(run_cli, clean_image):
    frames = np.stack([np.asarray(Image.open("noisy.png")), *[np.full_like(clean_image, 90)] * 5])
    tifffile.imwrite("in.tif", frames, imagej=True, metadata={"axes": "TYX"})
    assert "axes TYX" in run_cli("denoise in.tif -o out.tif --sigma 15").stdout
    run_cli("denoise noisy.png -o out.png --sigma 15")
    np.testing.assert_array_equal(tifffile.imread("out.tif"), [read_image("out.png"), *frames[1:]])


def test_inpaint_fills_masked_or_transparent_pixels(run_cli, photograph, rng):
    missing = rng.random(photograph.shape[:2]) < 0.3
    damaged = photograph * ~missing[..., None]
    Image.fromarray(damaged).save("in.png")
    Image.fromarray(missing).save("mask.png")
    Image.fromarray(~missing).save("known.png")
    Image.fromarray(np.dstack([damaged, ~missing * np.uint8(255)])).save("erased.png")
    assert run_cli("inpaint in.png --mask mask.png -o a.png --json").fields["n_missing"] == missing.sum()
    run_cli("inpaint in.png --mask known.png --invert-mask -o b.png")
    run_cli("inpaint erased.png -o c.png")
    expected = circlet.inpaint(damaged, missing, channel_axis=-1)
    np.testing.assert_allclose(read_image("a.png"), expected.clip(0, 255), atol=0.501)
    np.testing.assert_array_equal(read_image("a.png")[~missing], photograph[~missing])
    np.testing.assert_array_equal(read_image("b.png"), read_image("a.png"))
    np.testing.assert_array_equal(read_image("c.png"), np.dstack([read_image("a.png"), np.full(missing.shape, 255)]))


@pytest.mark.parametrize("blur", ["--gaussian 1.5", "--kernel kernel.npy --nonnegative", ""])
def test_deblur_improves_psnr(run_cli, clean_image, blur):
    np.save("kernel.npy", 7 * ndimage.gaussian_filter(np.pad([[1.0]], 6), 1.5))
    Image.fromarray(np.rint(ndimage.gaussian_filter(clean_image.astype(float), 1.5)).astype(np.uint8)).save("in.png")
    fields = run_cli(f"deblur in.png -o out.png {blur} --reference clean.png --json").fields
    assert fields["psnr"] > fields["psnr_before"] + 1.5


def test_upscale_exceeds_bicubic_and_scales_alpha(run_cli, clean_image):
    small = Image.fromarray(clean_image).resize((48, 48), Image.Resampling.BICUBIC)
    small.convert("LA").save("in.png", dpi=(100, 100))
    run_cli("upscale in.png -o out.png")
    assert (read_image("out.png")[..., 1] == 255).all()
    assert Image.open("out.png").info["dpi"] == pytest.approx((200, 200), abs=0.1)
    bicubic = np.asarray(small.resize((96, 96), Image.Resampling.BICUBIC))
    assert compute_snr(clean_image.astype(float), read_image("out.png")[..., 0]) > compute_snr(
        clean_image.astype(float), bicubic
    )


@pytest.mark.parametrize("noise", ["", "--noise hiss.wav", "--noise 0:02-0:02.5", "--sigma 0.03"])
def test_denoise_audio_improves_snr(run_cli, melody, rng, noise):
    clean = np.pad(melody, (0, 8000))
    soundfile.write("clean.wav", clean, 16000)
    soundfile.write("in.flac", clean + 0.03 * rng.normal(size=clean.shape), 16000)
    soundfile.write("hiss.wav", 0.03 * rng.normal(size=16000), 16000)
    fields = run_cli(f"denoise in.flac -o out.flac {noise} --reference clean.wav --json").fields
    assert fields["snr"] == pytest.approx(compute_snr(clean, soundfile.read("out.flac")[0]), abs=0.01)
    assert fields["snr"] > fields["snr_before"] + 5


def test_denoise_limits_attenuation(run_cli, rng):
    soundfile.write("in.wav", 0.03 * rng.normal(size=32000), 16000)
    run_cli("denoise in.wav -o out.wav --max-attenuation 6")
    assert np.std(soundfile.read("out.wav")[0]) == pytest.approx(0.015, rel=0.1)


def test_declip_lowers_gain_to_fit_restored_peaks(run_cli, melody):
    soundfile.write("in.wav", np.clip(3 * melody, -1, 1), 16000)
    assert "declip" in run_cli("denoise in.wav -o denoised.wav").stderr
    assert "gain was lowered" in run_cli("declip in.wav -o out.wav").stderr
    restored = soundfile.read("out.wav")[0]
    assert np.abs(restored).max() < 0.995
    assert compute_snr(melody, restored * (melody @ restored) / (restored @ restored)) > 25


def test_declick_removes_impulses(run_cli, melody, rng):
    damaged = melody + 0.001 * rng.normal(size=len(melody))
    damaged[1500::4000] -= 0.4
    soundfile.write("in.wav", damaged, 16000)
    fields = run_cli("declick in.wav -o out.wav --reference clean.wav --json").fields
    assert fields["snr"] > fields["snr_before"] + 6


def test_inpaint_fills_time_ranges(run_cli, melody):
    damaged = melody.copy()
    damaged[8800:8880] = damaged[17600:17680] = 0
    soundfile.write("in.wav", damaged, 16000)
    fields = run_cli(
        "inpaint in.wav -o out.wav --range 0.55-0.555 --range 1.1-1.105 --reference clean.wav --json"
    ).fields
    assert fields["snr"] > fields["snr_before"] + 10
    np.testing.assert_array_equal(soundfile.read("out.wav")[0][:8800], soundfile.read("in.wav")[0][:8800])


def test_separate_outputs_sum_to_input(run_cli, melody, rng):
    hiss = 0.03 * np.diff(rng.normal(size=len(melody) + 1))
    soundfile.write("hiss.wav", hiss, 16000)
    soundfile.write("in.wav", melody + hiss, 16000, "FLOAT")
    for name in ("clean", "hiss"):
        run_cli(f"learn mixture {name}.wav -o {name}.npz --components 4 --patch 256 --patches 1000 --iterations 5")
    run = run_cli(
        "separate in.wav -o out.wav -m clean.npz -m hiss.npz --reference clean.wav --reference hiss.wav --json"
    )
    assert min(run.fields["snr"]) > 10
    parts = [soundfile.read(name)[0] for name in ("out-clean.wav", "out-hiss.wav")]
    np.testing.assert_allclose(sum(parts), melody + hiss, atol=1e-5)


def test_denoise_table_preserves_times_text_and_format(run_cli, rng):
    clean = np.sin(np.arange(1500) / 9)
    cells = [f"{value:.3f}".replace(".", ",") for value in clean + 0.1 * rng.normal(size=1500)]
    cells[700] = ""
    Path("in.csv").write_text("Rig 4\n\ntime;site;volts\n" + "".join(f"{n};A;{cell}\n" for n, cell in enumerate(cells)))
    assert "1 missing" in run_cli("denoise in.csv -o denoised.csv").stderr
    run_cli("inpaint denoised.csv -o out.csv --range 100-103")
    assert Path("denoised.csv").read_text().splitlines()[703] == "700;A;"
    lines = Path("out.csv").read_text().splitlines()
    assert [line.rpartition(";")[0] for line in lines[2:]] == ["time;site", *(f"{n};A" for n in range(1500))]
    assert np.std([float(line.split(";")[2].replace(",", ".")) for line in lines[3:]] - clean) < 0.06


def test_approximate_reports_snr_and_saves_codes(run_cli, clean_image):
    run_cli("learn dictionary clean.png -o model.npz --generators 3 --iterations 10")
    fields = run_cli("approximate clean.png -m model.npz -o out.npy --codes codes.npz --json").fields
    assert fields["snr"] == pytest.approx(compute_snr(clean_image.astype(float), np.load("out.npy")), abs=0.01)
    codes = sparse.load_npz("codes.npz")
    assert codes.shape[1] == 3 * 64 + 1
    assert 0 < codes.nnz <= 8 * codes.shape[0]


def test_device_matches_cpu_result(run_cli, clean_image):
    pytest.importorskip("torch")
    run_cli("denoise noisy.png -o local.png")
    run_cli("denoise noisy.png -o remote.png --device cpu")
    assert np.abs(read_image("local.png") - read_image("remote.png")).max() <= 1
    assert "no device 'cuda:99'" in run_cli("denoise noisy.png -o out.png --device cuda:99", status=1).stderr


def test_denoise_strength_matches_library(run_cli, clean_image):
    noisy = np.asarray(Image.open("noisy.png"))
    for strength in (0, 0.5):
        run_cli(f"denoise noisy.png -o out.npy --force --strength {strength}")
        np.testing.assert_array_equal(np.load("out.npy"), circlet.denoise(noisy, strength=strength))


@pytest.mark.parametrize("calibration", ["--read-noise 3 --black-level 400", "--read-noise 3", "--black-level 400", ""])
def test_denoise_calibrated_sensor_matches_true_noise_model(run_cli, clean_image, rng, calibration):
    photons = (ndimage.zoom(clean_image, 2, order=1) - clean_image.min()) / 4
    noisy = np.rint(400 + 2 * rng.poisson(photons) + rng.normal(0, 3, photons.shape))
    np.save("in.npy", noisy)
    fields = run_cli(f"denoise in.npy -o out.npy --gain 2 {calibration} --json").fields
    assert fields["read_noise"] ** 2 + 2 * (400 - fields["black_level"]) == pytest.approx(9, abs=8)
    expected = circlet.denoise(noisy, noise=circlet.Noise([3.0], growth=[2.0], brightness=[400.0]))
    assert np.std(np.load("out.npy") - 2 * photons) < 1.03 * np.std(expected - 2 * photons)


def test_inpaint_inverts_alpha_mask(run_cli):
    pixels = np.full((32, 32, 4), 60, np.uint8)
    pixels[..., 3] = 0
    pixels[14:18, 14:18] = 255
    Image.fromarray(pixels).save("in.png")
    run_cli("inpaint in.png -o out.png --invert-mask --preset fast")
    np.testing.assert_allclose(read_image("out.png"), np.broadcast_to([60, 60, 60, 255], pixels.shape), atol=1)


def test_table_in_long_format_is_processed_per_series(run_cli, rng):
    clean = np.sin(np.arange(400) / 20)[:, None] + [10, 500]
    noisy = clean + 0.1 * rng.normal(size=clean.shape)
    rows = [f"{time},{name},{noisy[time, index]:.3f}\n" for time in range(400) for index, name in enumerate("ab")]
    Path("in.csv").write_text("time,sensor,value\n" + "".join(rows))
    fields = run_cli("denoise in.csv -o out.csv --residual removed.csv --json").fields
    assert [part["sigma"] for part in fields["parts"]] == [[pytest.approx(0.1, rel=0.25)]] * 2
    denoised, residual = (np.loadtxt(name, delimiter=",", skiprows=1, usecols=2) for name in ("out.csv", "removed.csv"))
    assert np.std(denoised - clean.ravel()) < 0.05
    np.testing.assert_allclose(denoised + residual, noisy.ravel(), atol=0.002)
    np.save("mask.npy", np.arange(800) == 301)
    run_cli("inpaint in.csv -o filled.csv --mask mask.npy --preset fast")
    changed = np.not_equal(Path("filled.csv").read_text().splitlines(keepends=True)[1:], rows)
    assert np.flatnonzero(changed).tolist() == [301]


def test_demosaic_matches_library(run_cli, photograph):
    mosaic = np.take_along_axis(photograph, np.tile([[1, 0], [2, 1]], (48, 48))[..., None], axis=-1)[..., 0]
    Image.fromarray(mosaic).save("in.png")
    run_cli("demosaic in.png -o out.png --pattern grbg --sigma 0 --preset fast")
    expected = circlet.demosaic(mosaic, "GRBG", 0, preset="fast")
    np.testing.assert_allclose(read_image("out.png"), expected.clip(0, 255), atol=0.501)
