import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cohercast as cc
from benches import baselines


def walks(rng, count, length):
    return rng.normal(size=(count, length)).cumsum(axis=1) + 3 * np.sin(np.arange(length))


def expected(history, actual, season):
    return [baselines.reference_error(x[~np.isnan(x)], y, season) for x, y in zip(history, actual, strict=True)]


@pytest.mark.parametrize("count", [1, 11])
def test_every_short_length_and_some_long_equal_the_plain_form(count, isa, rng):
    for length in [*range(1, 34), 96, 101, 800, 3000]:
        horizon, season = int(rng.integers(1, 40)), int(rng.integers(1, 13))
        history, actual = np.hsplit(walks(rng, count, length + horizon), [length])
        assert_allclose(cc.reference_error(history, actual, season), expected(history, actual, season), rtol=1e-9)


def test_the_whole_of_a_long_history_counts(rng):
    history, actual = np.hsplit(walks(rng, 3, 40_005), [40_000])
    assert_allclose(cc.reference_error(history, actual), expected(history, actual, 1), rtol=1e-7)


def test_leading_gaps_mark_shorter_histories(isa, rng):
    history, actual = np.hsplit(walks(rng, 40, 47), [40])
    history[np.arange(40) < np.arange(40)[:, None]] = np.nan
    assert_allclose(cc.reference_error(history, actual, 6), expected(history, actual, 6), rtol=1e-9)


def test_a_recent_gap_spoils_only_its_instance_and_an_early_one_is_bridged(isa, rng):
    history, actual = np.hsplit(walks(rng, 9, 70), [60])
    filled = history.copy()
    filled[3, 20] = history[3, 16]
    right = np.array(expected(filled, actual, 4))
    history[0, 50] = actual[1, 9] = history[2] = history[3, 20] = right[:3] = np.nan
    assert_allclose(cc.reference_error(history, actual, 4), right, rtol=1e-9)


def test_unit_offset_and_flat_windows(rng):
    history, actual = np.hsplit(walks(rng, 9, 70), [60])
    plain = cc.reference_error(history, actual)
    for unit in (1e-100, 1e100):
        assert_allclose(cc.reference_error(unit * history, unit * actual), unit**2 * plain, rtol=1e-10)
    assert_allclose(cc.reference_error(history + 1e8, actual + 1e8), plain, rtol=1e-6)
    assert cc.reference_error(np.full(30, 0.1), np.full(3, 0.1)) == 0
    assert cc.reference_error(np.full(30, 0.1), np.full(3, 2.1)) == pytest.approx(4)


def test_any_layout_type_and_number_of_workers(rng):
    values = rng.integers(0, 99, size=(3000, 60, 3))
    history, actual = values[:, :48], values[:, 48:]
    plain = cc.reference_error(*(np.ascontiguousarray(v.swapaxes(1, 2), float) for v in (history, actual)), axis=-1)
    assert_array_equal(cc.reference_error(history.astype("f"), actual, axis=1, workers=2), plain)
    assert_allclose(cc.reference_error(da.from_array(history, (700, 20, 2)), actual, axis=1).compute(), plain)
    assert cc.reference_error(history[:0], actual[:0], axis=1).shape == (0, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: cc.reference_error(x, x[:, :0]), "actual has shape .* no values"),
        (lambda x: cc.reference_error(x, x, season=0), "season"),
        (lambda x: cc.reference_error(np.where(x == x[2, 7], np.inf, x), x), r"history holds inf at index \(2, 7\)"),
    ],
)
def test_bad_input_is_named(call, message, rng):
    with pytest.raises(ValueError, match=message):
        call(rng.normal(size=(9, 20)))
