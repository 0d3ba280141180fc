import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

from benches.synthetic import DAY, TREE, retail
from cohercast import Hierarchy


def test_edges_give_the_summing_matrix_by_reachability():
    assert TREE.nodes == ("total", "east", "west", "a", "b", "c", "d", "e")
    assert list(TREE.levels.values()) == [("total",), ("east", "west"), TREE.leaves]
    expected = np.vstack([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0], [0, 0, 0, 1, 1], np.eye(5)])
    assert_array_equal(TREE.summing_matrix.toarray(), expected)
    assert Hierarchy.from_matrix(scipy.sparse.coo_matrix(expected[:3]), TREE.nodes) == TREE


def test_a_leaf_may_have_two_parents_and_edges_may_be_pairs():
    h = Hierarchy.from_edges([("red", "x"), ("red", "y"), ("big", "y"), ("big", "z")])
    assert_array_equal(h.aggregate([1, 2, 4]), [3, 6, 1, 2, 4])


def test_a_gap_reaches_only_its_ancestors():
    assert_array_equal(TREE.aggregate([1, 2, 3, np.nan, 5]), [np.nan, 6, np.nan, 1, 2, 3, np.nan, 5])


def test_temporal_blocks_as_sums_and_means():
    assert_array_equal(Hierarchy.temporal([1, 4, 2]).aggregate([1, 2, 3, 4]), [10, 3, 7, 1, 2, 3, 4])
    assert_array_equal(Hierarchy.temporal([4, 2, 1], "mean").aggregate([1, 2, 3, 4]), [2.5, 1.5, 3.5, 1, 2, 3, 4])
    inferred = Hierarchy.from_matrix(DAY.aggregation_matrix, DAY.nodes)
    assert list(inferred.levels.values()) == list(DAY.levels.values())


def test_cross_temporal_nodes_hold_both_sums(rng):
    h, values = TREE.cross(DAY), rng.random((5, 24))
    named = dict(zip(h.nodes, h.aggregate(values.ravel()), strict=True))
    assert len(named) == 8 * 31
    assert_allclose([named["west@k6_2"], named["b@k1_3"]], [values[3:, 6:12].sum(), values[1, 2]])


@pytest.mark.parametrize("kind", [dict, pd.DataFrame, pl.DataFrame, pa.table])
def test_crossed_keys(kind):
    keys = kind({"shop": ["N/A", "N/A", "01", "1", "1"], "item": ["a/b", "c", "c", "c", "c"]})
    h = Hierarchy.from_keys(keys, [["shop"], ["item"]])
    assert h.nodes == ("total", "N\\/A", "01", "1", "a\\/b", "c", "N\\/A/a\\/b", "N\\/A/c", "01/c", "1/c")
    assert_array_equal(h.aggregate([1, 2, 4, 8]), [15, 3, 4, 8, 1, 14, 1, 2, 4, 8])


def test_keys_that_collide_across_columns_are_qualified_and_unused_categories_ignored():
    keys = pd.DataFrame({"shop": pd.Categorical([1, 2, 2], categories=range(5000)), "item": [1, 1, 2]})
    assert Hierarchy.from_keys(keys, ["shop", "item"]).nodes[:4] == ("total", "shop=1", "shop=2", "item=1")
    assert len(Hierarchy.from_keys(keys, ["shop", "item"]).leaves) == 3


@pytest.mark.parametrize(
    "kind", [dict, pd.DataFrame, pl.DataFrame, pa.table, lambda k: pd.DataFrame(k).convert_dtypes()]
)
@pytest.mark.parametrize("levels", [[["region"], ["region", "shop"]], ["region", "shop"]])
def test_a_region_without_shops_is_a_leaf(kind, levels):
    h = Hierarchy.from_keys(kind({"region": ["A", "B", "A", "C", "B"], "shop": [1, None, 2, None, None]}), levels)
    assert h.leaves == ("A/1", "B", "A/2", "C")
    assert h.levels["region"] == ("A", "B", "C")
    values = dict(zip(h.nodes, h.aggregate([1, 2, 4, 8]), strict=True))
    assert (values["total"], values["A"], values["B"]) == (15, 5, 2)


def test_uneven_depth_crossed_with_products():
    keys = {"region": list("AAAABB"), "shop": [*"xxyy", None, None], "item": ["tea", "rum"] * 3}
    places = [[], ["region"], ["region", "shop"]]
    h = Hierarchy.from_keys(keys, [*places, *([*place, "item"] for place in places)])
    above = {"total": 63, "A": 15, "B": 48, "A/x": 3, "A/y": 12, "tea": 21, "rum": 42, "A/tea": 5, "A/rum": 10}
    assert dict(zip(h.nodes[:-6], h.aggregate(2 ** np.arange(6)), strict=False)) == above
    assert h.leaves[-2:] == ("B/tea", "B/rum")


def test_edges_may_have_weights():
    h = Hierarchy.from_edges([("T", "a"), ("T", "b", -1), ("b", "x", 0.5), ("b", "y", 2)])
    assert h == Hierarchy.from_edges({"T": {"a": 1, "b": -1}, "b": {"x": 0.5, "y": 2}})
    assert_array_equal(h.aggregate([100, 10, 1]), [93, 7, 100, 10, 1])
    cancelling = Hierarchy.from_edges({"net": {"gross": 1, "tax": -1}, "gross": ["pay", "tax"]})
    assert_array_equal(cancelling.aggregation_matrix.toarray(), [[0, 1], [1, 1]])


def test_retail_size_stays_sparse():
    h = retail(3049)
    assert (len(h.nodes), h.aggregation_matrix.nnz) == (42_840, 11 * 30_490)


def test_constraints_keep_their_columns_order_and_may_be_redundant(rng):
    matrix = np.array([[0, 1, 1, -1, 0], [0, 2, 2, 0, -2], [0, 1, 1, 1, -2]])
    h = Hierarchy.from_constraints(matrix, list("vwxyz"))
    assert (h.nodes, h.leaves) == (tuple("vwxyz"), ("v", "x", "z"))
    assert_allclose(matrix @ h.aggregate(rng.random(3)), 0, atol=1e-14)


def test_ten_thousand_levels_do_not_overflow_the_stack():
    h = Hierarchy.from_edges({level: [level + 1] for level in range(10_000)})
    assert len(h.levels) == 10_001
    assert_array_equal(h.aggregate([2.0]), np.full(10_001, 2.0))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Hierarchy.from_edges({"a": ["b"], "b": ["c", "a"]}), "cycle: '[ab]' -> '[ab]'"),
        (lambda: Hierarchy.from_edges({"t": ["a", "b"], "a": ["x"], "b": ["x"]}), "'x' is reached twice from 't'"),
        (lambda: Hierarchy.from_edges({"t": ["a", "a"]}), "'a' is repeated"),
        (lambda: Hierarchy.from_edges({"t": "ab"}), "must be a list"),
        (lambda: Hierarchy.from_edges({}), "no edges"),
        (lambda: Hierarchy.from_edges({"a": ["total"], "b": ["total"]}), "upside down"),
        (lambda: Hierarchy.from_edges({"a": ["x", "y"], "b": ["x"], "x": ["t"], "y": ["t"]}), "upside down"),
        (lambda: Hierarchy.from_edges({"t": {"a": ["x"]}}), "weight of 'a' under 't' must be a number"),
        (lambda: Hierarchy.from_edges([("t", "a", np.nan)]), "must be finite"),
        (lambda: Hierarchy.from_edges([("t", "a", 0)]), "come to 0"),
        (lambda: Hierarchy.from_keys({"a": "xx", "b": ["y", None]}, ["a", "b"]), "missing key under 'x'"),
        (lambda: Hierarchy.from_keys({"a": ["x", None], "b": "yz"}, ["a", ["a", "b"]]), "'a' has a missing key"),
        (lambda: Hierarchy.from_matrix([[1, 1]], ["t", "a", "a"]), "'a' is repeated"),
        (lambda: Hierarchy.from_matrix([[1, 1]], ["a", "b"]), "expected 3 names"),
        (lambda: Hierarchy.from_matrix([[1, 1], [0, 0]]), "row 1 .* all zero"),
        (lambda: Hierarchy.from_matrix([[1, np.inf]]), "inf at row 0, column 1"),
        (lambda: Hierarchy.from_matrix([[1, 1]], "tab", {"top": ["t"]}), "'a' is in no level"),
        (lambda: Hierarchy.temporal([24, 7, 1]), "7 do not divide the period 24"),
        (lambda: Hierarchy.temporal([24, 12]), "must include 1"),
        (lambda: Hierarchy.from_keys({"a": ["x", None]}, ["a"]), "'a' has a missing key"),
        (lambda: Hierarchy.from_keys({"a": ["x"]}, ["b"]), "no column 'b'"),
        (lambda: Hierarchy.from_constraints(np.eye(2)), "rank 2"),
        (lambda: DAY.cross(TREE), r"regions.cross\(day\)"),
    ],
)
def test_bad_hierarchies_are_named(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


@pytest.mark.usefixtures("isa")
def test_long_runs_of_leaves_add_up_whatever_breaks_them(rng):
    matrix, values = np.ones((6, 203)), rng.normal(size=(9, 203))
    matrix[1, :45], matrix[2, 70], matrix[3, 70], matrix[4] = 0, 0, 2, 0.25
    matrix[5, rng.random(203) < 0.5] = 0
    h = Hierarchy.from_matrix(matrix)
    assert_allclose(h.aggregate(values)[:, :6], values @ matrix.T, atol=1e-12)
    values[0, 70] = np.nan
    assert np.isnan(h.aggregate(values)[0, :3]).tolist() == [True, True, False]
