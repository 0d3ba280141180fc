import gc
import tracemalloc

import numpy as np
import pytest
import scipy.signal
import xarray
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

import cohercast as cc
from benches.baselines import chunked_score
from tests import twins
from tests.twins import assert_close

pytestmark = pytest.mark.usefixtures("isa")


def assert_same_scores(first, second, tolerance):
    for name, values in first.columns().items():
        assert_allclose(values, second.columns()[name], rtol=tolerance, atol=tolerance, err_msg=name)


def assert_equals_numpy(scores, *arrays, tolerance=1e-9, **options):
    for name, expected in chunked_score(*arrays, **options).items():
        assert_allclose(getattr(scores, name), expected, rtol=tolerance, atol=tolerance * (name == "scp"), err_msg=name)


def test_scores_equal_numpy_at_every_small_length(rng):
    for length in [*range(9, 200), 336, 719, 720, 1021, 2048, 70_001]:
        x, y, f = rng.normal(size=(3, 1 + length % 11, length)).cumsum(axis=-1)
        assert_equals_numpy(cc.score(x, y, f), x, y, f)


@pytest.mark.parametrize(
    ("segment", "overlap", "window"),
    [(32, 0.5, "hann"), (21, 0, "boxcar"), (10, 0.8, ("tukey", 0.3)), (37, 0.75, "hamming")],
)
@pytest.mark.parametrize("instances", [1, 13])
def test_welch_equals_scipy(segment, overlap, window, instances, rng):
    x, y, f = rng.normal(size=(3, 150, instances))
    w = cc.welch(x + 3, y, axis=0, segment=segment, overlap=overlap, window=window)
    options = {"window": window, "nperseg": segment, "noverlap": segment - w.grid.hop, "detrend": False, "axis": 0}
    x, y = x - x.mean(axis=0), y - y.mean(axis=0)
    frequencies, sxy = scipy.signal.csd(x, y, **options)
    assert_allclose(w.frequencies, frequencies)
    assert_close(w.sxy, sxy, 1e-12)
    assert_close(w.sxx, scipy.signal.welch(x, **options)[1], 1e-12)
    assert_close(w.syy, scipy.signal.welch(y, **options)[1], 1e-12)
    assert_close(w.coherence, scipy.signal.coherence(x, y, **options)[1], 1e-12)
    scores = cc.score(x, y, f, axis=0, segment=segment, overlap=overlap, window=window)
    assert_equals_numpy(
        scores, x.T, y.T, f.T, segment=segment, hop=w.grid.hop, taper=scipy.signal.get_window(window, segment)
    )


def read_only(values):
    values = values.copy()
    values.flags.writeable = False
    return values


LAYOUTS = {
    "fortran": np.asfortranarray,
    "reversed": lambda v: v[::-1, :, ::-1].copy()[::-1, :, ::-1],
    "strided": lambda v: np.repeat(v, 2, axis=-1)[..., ::2],
    "channel-last": lambda v: v.swapaxes(1, 2).astype("f", order="C").swapaxes(1, 2),
    "unaligned": lambda v: np.frombuffer(b"x" + v.tobytes(), offset=1).reshape(v.shape),
    "read-only": read_only,
    "list": np.ndarray.tolist,
    "xarray": xarray.DataArray,
    **{dtype: lambda v, dtype=dtype: v.astype(dtype) for dtype in ("f2", "f4", ">f8", "g", "i1", "i2", "i4", "i8")},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_and_type_do_not_matter(layout, rng):
    arrays = rng.integers(-100, 100, (3, 9, 3, 50)).astype(float)
    assert_same_scores(cc.score(*map(LAYOUTS[layout], arrays), axis=-1), cc.score(*arrays, axis=-1), 0)


def test_unsigned_memory_mapped_and_empty_arrays(rng, tmp_path):
    x, y = rng.integers(0, 255, (2, 5, 40))
    for dtype in ("u1", "u2", "u4", "u8"):
        np.save(tmp_path / "x.npy", x.astype(dtype))
        assert_same_scores(cc.score(np.load(tmp_path / "x.npy", mmap_mode="r"), y), cc.score(x, y), 0)
    assert cc.score(x[:0], y[:0], y[:0]).lur.shape == cc.scan(np.zeros((99, 0)), 24).scp.shape[1:] == (0,)


def test_input_is_not_copied(rng):
    x = rng.normal(size=(2000, 720, 3)).astype("f")
    cc.score(x[:8], x[:8], axis=1)
    tracemalloc.start()
    cc.score(x, x[::-1], x, axis=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 10


def test_an_instance_does_not_depend_on_its_neighbours_or_on_workers(rng):
    x, y, f = rng.normal(size=(3, 3000, 96))
    clean = cc.score(x, y, {"a": f, "b": x})
    assert_same_scores(cc.score(x, y, {"a": f, "b": x}, workers=2), clean, 0)
    assert_allclose(cc.score(x[5], y[5], f[5]).lur, clean.models["a"].lur[5], rtol=1e-12)
    x[1, 3] = y[2, 90] = f[3, 0] = np.nan
    spoiled = cc.score(x, y, {"a": f, "b": x}).columns()
    for name, values in clean.columns().items():
        values = values.copy()
        values[[1, 2, 3] if name.startswith("a-") else [1, 2]] = np.nan
        assert_array_equal(spoiled[name], values)


@pytest.mark.parametrize("level", [0.1, 1e9])
def test_flat_windows(level, rng):
    noise, flat = rng.normal(size=(9, 96)), np.full((9, 96), level)
    future = cc.score(noise, flat, noise)
    assert np.isnan([future.coherent_share, future.adjusted_share, future.scp, future.lur]).all()
    assert_allclose(future.mse_bound, (level - noise.mean(axis=1)) ** 2)
    history = cc.score(flat, noise, noise)
    assert_array_equal(history.coherent_share, 0)
    assert np.isnan(history.lur).all()
    assert_array_equal(cc.score(noise[::-1], noise, flat).lur, 0)


def test_scale_and_offset(rng):
    x, y, f = rng.integers(-1000, 1000, (3, 9, 96)) / 1024
    plain = cc.score(x, y, f)
    assert_same_scores(cc.score(x + 2**27, y + 2**27, f + 2**27), plain, 1e-12)
    assert_equals_numpy(cc.score(1e6 * x, y, f), 1e6 * x, y, f)
    for unit in (1e-100, 1e-5, 1e100):
        scaled = cc.score(unit * x, unit * y, unit * f)
        assert_allclose([scaled.scp, scaled.lur], [plain.scp, plain.lur], rtol=1e-10)


def test_unequal_lengths(rng):
    x, y, f = rng.normal(size=(3, 4, 200))
    assert_equals_numpy(cc.score(x, y[:, :100]), x[:, 100:], y[:, :100])
    longer = cc.score(x[:, :100], y, f)
    assert longer.length == 100
    assert_allclose(longer.lur, cc.score(x[:, :100], y[:, :100], f[:, :100]).lur)
    assert_allclose(longer.mse, ((y - f) ** 2).mean(axis=1))


def test_bands_add_up_and_find_a_period(rng):
    x, y, f = rng.normal(size=(3, 50, 192)) + 3 * np.sin(2 * np.pi * np.arange(192) / 12)
    for bands, count in [(3, 3), ("low/mid/high", 3), (7, 7), ([0.1, 0.3], 3), (cc.Bands.from_periods([24, 6]), 3)]:
        s = cc.score(x, y, f, bands=bands)
        model = s.models["forecast"]
        assert s.band_energy.shape == (50, count)
        assert_allclose(s.band_energy.sum(axis=1), 1)
        assert_allclose(s.band_predictable.sum(axis=1), s.coherent_share)
        assert_allclose((model.band_lur * s.band_predictable).sum(axis=1) / s.coherent_share, s.lur)
        assert_allclose(model.band_error.sum(axis=1) + model.bias**2, s.mse)
    power = abs(twins.segment_spectra(y[0], s.grid)) ** 2
    assert s.band_energy[0, 1] == pytest.approx(power[:, 2:8].sum() / power.sum())


def test_error_splits_into_bias_gain_and_the_incoherent_rest(rng):
    x, y, noise = rng.normal(size=(3, 20, 720))
    y -= y.mean(axis=1, keepdims=True)
    models = cc.score(
        x, y, {"flipped": -10 * y, "shifted": y + 2, "half": y / 2, "flat": 0 * y, "noisy": y + noise}
    ).models
    assert_allclose(models["flipped"].lur, models["half"].lur)
    assert_allclose([models["flipped"].removed_share, models["half"].removed_share], [[-120] * 20, [0.75] * 20])
    assert_allclose(models["flipped"].gain_phase_error, models["flipped"].mse)
    assert_allclose(models["shifted"].bias, 2)
    assert_allclose(models["flat"].incoherent_error, y.var(axis=1))
    assert 0.4 < models["noisy"].gain_phase_error.mean() < 0.65  # halving it would remove half


@pytest.mark.parametrize("length", [24, 36, 96, 192, 336, 720])
def test_white_noise_has_no_adjusted_share(length, rng):
    x, y = rng.normal(size=(2, 1500, length, 7))
    assert abs(cc.score(x, y, axis=1).adjusted_share.mean()) < 0.01
    x, y = x[:300], y[:300]
    assert abs(cc.score_multivariate(x, y, 1, 2).adjusted_share.mean()) < 0.03
    for features in ("polynomial", "fourier"):
        assert abs(cc.score_nonlinear(x, y, features, axis=1).adjusted_share.mean()) < 0.03


def test_differencing_removes_what_wandering_adds(rng):
    noise = rng.normal(size=(3, 4000, 96))
    for x, y, f in (noise.cumsum(axis=-1), scipy.signal.lfilter([1], [1, -0.9], noise)):
        differenced = cc.score(x, y, f, difference=True)
        assert abs(differenced.adjusted_share.mean()) < 0.01 < 0.03 < cc.score(x, y).adjusted_share.mean()
        assert_equals_numpy(differenced, *np.diff([x, y, f]))


def test_scp_rises_with_the_signal_to_noise_ratio(rng):
    wave, noise = np.sin(2 * np.pi * np.arange(192) / 12), rng.normal(size=(300, 192))
    scp = [cc.score(*np.hsplit(size * wave + noise, 2)).scp.mean() for size in (0, 0.5, 1, 2, 4, 30)]
    assert (np.diff(scp) > 0).all()
    assert scp[-1] > 0.99


def test_extensions_equal_their_definition(rng):
    x, y = rng.normal(size=(2, 10, 4, 60))
    s = cc.score_multivariate(x, y[:, :2], axis=2, channel_axis=1, segment=15)
    assert_allclose([s.coherent_share[9, 1], s.noise_floor[9, 1]], twins.multiple_share(x[9], y[9, 1], s.grid))
    s = cc.score_nonlinear(x, y, lambda z: np.abs(z), axis=2)
    expected = twins.multiple_share([x[3, 2], abs(x[3, 2] - x[3, 2].mean())], y[3, 2], s.grid)
    assert_allclose([s.coherent_share[3, 2], s.noise_floor[3, 2]], expected)


def test_extensions_find_what_the_plain_score_misses(rng):
    x, noise = rng.normal(size=(2, 400, 96, 7))
    driven, squared = x[..., 3:4] + 0.3 * noise[..., :1], x[..., 0] ** 2 + 0.3 * noise[..., 0]
    assert abs(cc.score(x[..., :1], driven, axis=1).adjusted_share.mean()) < 0.02
    assert cc.score_multivariate(x, driven, 1, 2).adjusted_share.mean() > 0.2
    assert abs(cc.score(x[..., 0], squared).adjusted_share.mean()) < 0.05
    for features in ("polynomial", "fourier"):
        assert cc.score_nonlinear(x[..., 0], squared, features).adjusted_share.mean() > 0.2


@pytest.mark.parametrize(
    ("horizon", "channels", "options"),
    [
        (96, 3, {"bands": 3}),
        (24, 1, {}),
        (50, 9, {"window": "blackman", "overlap": 0.8}),
        (96, 2, {"difference": True}),
        (96, 2, {"stride": 4}),
        (96, 2, {"stride": 5}),
        (720, 1, {"workers": 2}),
    ],
)
def test_scan_equals_score_on_the_same_windows(horizon, channels, options, rng):
    series = rng.normal(size=(2 * horizon + 2300, channels)) + 1e8
    series[300, 0], series[700, 0], series[900:1100] = np.nan, 1e8 + 1e5, 1e8 + 0.1
    windows = sliding_window_view(series, 2 * horizon, axis=0)[:: options.get("stride", 1)].swapaxes(1, 2)
    forecast = windows[:, horizon:] + rng.normal(size=windows[:, horizon:].shape)
    scanned = cc.scan(series, horizon, forecast, **options)
    options = {name: value for name, value in options.items() if name != "stride"}
    expected = cc.score(windows[:, :horizon], windows[:, horizon:], forecast, axis=1, **options)
    for name in ("scp", "coherent_share", "mse_bound", "variance", "mse", "lur"):
        assert_allclose(getattr(scanned, name), getattr(expected, name), rtol=1e-9, atol=1e-9 * (name == "scp"))


def test_scan_puts_origins_where_time_was(rng):
    for extra in range(10):
        series = rng.normal(size=(2, 48 + extra, 3))
        s = cc.scan(series, 24, axis=1)
        assert s.scp.shape == (2, extra + 1, 3)
        assert_allclose(s.mse_bound[1, -1, 2], cc.score(*np.split(series[1, extra:, 2], 2)).mse_bound)


def test_many_lengths_leave_bounded_memory(rng):
    x = rng.normal(size=(4, 1300))

    def held_after(lengths):
        for length in lengths:
            cc.score(x[:, :length], x[:, :length])
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    early, late = held_after(range(1300, 1000, -1)), held_after(range(1000, 100, -1))
    tracemalloc.stop()
    assert late < early + 100_000


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: cc.score(x, x, segment=200), "segment from 2 to 48, or windows of at least 400"),
        (lambda x: cc.score(x[:, :5], x[:, :5]), "at least 6 values"),
        (lambda x: cc.score(x[None], x[None]), "say which is time"),
        (lambda x: cc.score(x, x[1:]), "may differ only along time"),
        (lambda x: cc.score(x, x, {"m": x[:, 1:]}), "'m' has shape"),
        (lambda x: cc.score(x, np.where(x == x[2, 7], np.inf, x)), r"actual holds inf at index \(2, 7\)"),
        (lambda x: cc.score(x, x, x * 1e200), "forecast 'forecast' holds"),
        (lambda x: cc.scan(np.where(x == x[2, 7], -np.inf, x), 24, axis=1), "series holds -inf"),
        (lambda x: cc.scan(x[0], 50), "need 100"),
        (lambda x: cc.score(x, x, bands=[24]), "Bands.from_periods"),
        (lambda x: cc.score(x, x, overlap=1), "overlap"),
        (lambda x: cc.score(x, x).band_energy, "no bands"),
    ],
)
def test_bad_input_is_named(call, message, rng):
    with pytest.raises(ValueError, match=message):
        call(rng.normal(size=(9, 96)))
