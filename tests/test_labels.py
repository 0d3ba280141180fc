import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal, assert_equal

import cohercast as cc
from benches.synthetic import TREE, stream

BASE, _, OUTCOME = stream(TREE, 60)
ERRORS = OUTCOME - BASE
COVARIANCE = ERRORS.T @ ERRORS
FORECAST = cc.reconcile(BASE, TREE, residuals=ERRORS)
READERS = {
    "base": (BASE, lambda v: cc.reconcile(v, TREE, "ols").mean),
    "residuals": (ERRORS, lambda v: cc.reconcile(BASE, TREE, residuals=v).mean),
    "history": (
        OUTCOME,
        lambda v: cc.reconcile(BASE, TREE, "top_down", proportions="average_proportions", history=v).mean,
    ),
    "online": (BASE, lambda v: cc.OnlineReconciler(TREE).run(v, OUTCOME[:, 3:]).mean),
    "evaluate base": (BASE, lambda v: cc.evaluate(FORECAST, v, OUTCOME).columns),
    "evaluate outcome": (OUTCOME, lambda v: cc.evaluate(FORECAST, BASE, v).columns),
    "base variance": (ERRORS**2, lambda v: cc.evaluate(FORECAST, BASE, OUTCOME, base_variance=v).columns),
    "coverage": (OUTCOME, lambda v: cc.coverage(FORECAST, v).columns),
    "by horizon": (BASE, lambda v: cc.rrmse_by_horizon(FORECAST, v, OUTCOME).columns),
}


def backward(values):
    return pd.DataFrame(values, columns=TREE.nodes).iloc[:, ::-1]


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
@pytest.mark.parametrize("reader", READERS)
def test_columns_are_read_by_label_and_one_misspelt_is_named(reader, kind):
    values, read = READERS[reader]
    assert_equal(read(kind(backward(values))), read(values))
    with pytest.raises(ValueError, match=f"lacks '{TREE.nodes[4]}' and should not have 'typo'"):
        read(kind(backward(values).rename(columns={TREE.nodes[4]: "typo"})))


def test_a_covariance_is_read_by_the_labels_of_both_axes():
    labelled = pd.DataFrame(COVARIANCE, TREE.nodes, TREE.nodes)
    turned = labelled.iloc[::-1, ::-1]
    for frame in (
        turned,
        labelled.iloc[::-1],
        labelled.iloc[:, ::-1],
        turned.reset_index(drop=True),
        pl.from_pandas(turned),
    ):
        assert_array_equal(cc.reconcile(BASE, TREE, frame).mean, cc.reconcile(BASE, TREE, COVARIANCE).mean)
    variances = pd.Series(COVARIANCE.diagonal(), TREE.nodes)
    assert_array_equal(
        cc.reconcile(BASE, TREE, variances[::-1]).mean, cc.reconcile(BASE, TREE, variances.to_numpy()).mean
    )
    with pytest.raises(ValueError, match="index is read by label, but lacks"):
        cc.fit(TREE, labelled.rename(index={TREE.nodes[0]: "typo"}))


def test_series_lists_repeats_and_frames_without_labels():
    expected, frame = cc.reconcile(BASE[:2], TREE, "ols").mean, backward(BASE[:2])
    for values in ([frame.iloc[0], frame.iloc[1]], pd.DataFrame(BASE[:2]), pl.DataFrame(BASE[:2])):
        assert_array_equal(cc.reconcile(values, TREE, "ols").mean, expected)
    with pytest.raises(ValueError, match=f"repeats '{TREE.nodes[-1]}'"):
        cc.reconcile(frame.iloc[:, [0, *range(8)]], TREE, "ols")
    numbered = cc.Hierarchy.from_edges({1: [2, 3]})
    assert_array_equal(cc.reconcile(pd.Series(np.array([9, 4, 5])), numbered, "bottom_up").mean, [9, 4, 5])
