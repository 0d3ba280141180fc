import pytest

from benches.batch_coverage import by_horizon, by_level
from benches.real_cases import tourism_case


@pytest.mark.parametrize("method", ["mint_shrink", "wls_var", "ols", "bottom_up"])
def test_intervals_from_60_rows_hold_at_every_level_of_tourism(method, data):
    held = by_level(tourism_case(data), 60, method, fits=24)
    assert 0.85 <= held.min() <= held.max() <= 0.95


@pytest.mark.parametrize("name", ["labour", "traffic", "wiki2"])
def test_intervals_from_one_step_fitted_values_hold_at_every_horizon(name, data):
    held = by_horizon(data, name, together=True)
    assert 0.83 <= held.min() <= held.max() <= 0.96
