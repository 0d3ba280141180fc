"""Files of every kind that the command line reads."""

import io
import json
import os
import re
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose

import cohercast as cc
from benches.synthetic import TREE, cross_validation, nixtla_hierarchy
from cohercast.io import hierarchies, reading

OLS = "--method ols -o out.parquet"


def read(tmp_path, text, **dialect):
    (tmp_path / "in.csv").write_text(text, encoding="utf-8")
    return reading.read(tmp_path / "in.csv", reading.Dialect(**dialect)).table.to_native().to_pydict()


def times(tmp_path, cells, **dialect):
    return read(tmp_path, "ds;y\n" + "".join(f"{cell};1\n" for cell in cells), **dialect)["ds"]


@pytest.mark.parametrize(
    ("cells", "first"),
    [
        (["2024-W05"], datetime(2024, 1, 29)),
        (["2024 W05"], datetime(2024, 1, 29)),
        (["2024 Feb"], datetime(2024, 2, 1)),
        (["Q2 2024"], datetime(2024, 4, 1)),
        (["2024M02"], datetime(2024, 2, 1)),
        (["Mon, 5 Feb 2024 12:30 AM"], datetime(2024, 2, 5, 0, 30)),
        (["24-01-30", "24-01-31", "24-02-01"], datetime(2024, 1, 30)),
        (["30/01/24", "31/01/24", "01/02/24"], datetime(2024, 1, 30)),
        (["2024-07-01 01:00:00 CEST"], datetime(2024, 6, 30, 23, tzinfo=UTC)),
        (["2024-07-01T01:00-03:30[America/St_Johns]"], datetime(2024, 7, 1, 4, 30, tzinfo=UTC)),
    ],
)
def test_spellings_of_times(cells, first, tmp_path):
    assert times(tmp_path, cells)[0] == first


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["2024-07-01 01:00:00 BST"], "row 2.*names its zone"),
        (["2024-07-01 01:00:00 Europe/Berlin"], "row 2.*names its zone"),
        (["2024-07-01 01:00Z", "2024-07-01 02:00"], "row 3.*has no zone"),
        (["24-01-02", "24-01-03"], "its day or its year first"),
        (["28.02.2023", "30.02.2023"], "row 3.*is not a time"),
    ],
)
def test_doubtful_times_are_refused(cells, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        times(tmp_path, cells)


def test_a_date_format_settles_the_order(tmp_path):
    assert times(tmp_path, ["24-01-02 03:04"], date_format="%y-%m-%d %H:%M") == [datetime(2024, 1, 2, 3, 4)]
    assert times(tmp_path, ["2024010203"], date_format="%Y%m%d%H") == [datetime(2024, 1, 2, 3)]


def test_separators_and_numbers(tmp_path):
    assert read(tmp_path, "ds;Load, MW;Price, EUR\n1;1 234,5;2,5\n2;3,5;4,5\n")["Load, MW"] == [1234.5, 3.5]
    assert read(tmp_path, "ds y m\n1 2\n\n2 3 4 \n", separator=" ") == {"ds": [1, 2], "y": [2, 3], "m": [None, 4]}
    with pytest.raises(ValueError, match="row 4: '12 34' is not a number"):
        read(tmp_path, "ds,y\n1,5\n\n2,12 34\n")
    with pytest.raises(ValueError, match="row 3 opens a quote"):
        read(tmp_path, 'ds,y,note\n1,5,a\n2,6,"b\n3,7,c\n')


def test_every_kind_of_file_gives_one_result(run, monkeypatch):
    cv = cross_validation(TREE, 6, 2)[0]
    cv.to_csv("cv.csv")
    cv.to_excel("cv.xlsx")
    cv.assign(ds=cv["ds"].dt.to_period("h")).to_feather("cv.feather")
    cv.to_parquet("parts", partition_cols=["unique_id", "cutoff"])
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path("cv.csv").read_bytes())))
    keys = ["unique_id", "cutoff", "ds"]
    expected = cc.frames.reconcile(cv, TREE, "ols").sort_values(keys)
    for source in ("cv.xlsx", "cv.feather", "parts", "-"):
        assert run(f"reconcile {source} --hierarchy tree.json {OLS}") == "cohercast: models 'm'\n"
        result = pd.read_parquet("out.parquet").sort_values(keys, ignore_index=True)
        pd.testing.assert_frame_equal(result[list(expected)], expected.reset_index(drop=True), check_dtype=False)


def test_the_command_names_its_columns_and_refuses_options_that_cannot_apply(run):
    cv = cross_validation(TREE, 6, 2)[0].assign(h=1, fold=2)
    cv.to_parquet("cv.parquet")
    with pd.ExcelWriter("cv.xlsx") as book:
        cv[:3].to_excel(book, sheet_name="draft")
        cv.to_excel(book, sheet_name="final")
    rest = f"--hierarchy tree.json {OLS}"
    assert "models 'm'; other columns 'h', 'fold'" in run(f"reconcile cv.xlsx --sheet final {rest}")
    assert "'draft', 'final'; say which with --sheet" in run(f"reconcile cv.xlsx {rest}", 2)
    assert "--decimal is for CSV" in run(f"reconcile cv.parquet --decimal , {rest}", 2)


def test_a_target_column_makes_the_others_models(run):
    cv = cross_validation(TREE, 40, 1)[0].query("unique_id == 'a'")
    cv[["ds", "y", "m"]].set_axis(["time", "Real price", "DNN"], axis=1).to_csv("wide.csv", index=False)
    run(["score", "wide.csv", "--target-column", "Real price", "--horizon", "4", "--json", "r.json"])
    assert list(cc.Summary.load("r.json").model_names) == ["DNN"]


def test_a_fable_is_its_own_hierarchy(run):
    rows = [("<aggregated>", 100), ("a", 30), ("b", 61)]
    Path("fc.csv").write_text(
        '"","State",".model","Quarter","Trips",".mean"\n'
        + "".join(f'"{i + 1}","{key}","ets","2024 Q1","N({mean}, 9)",{mean}\n' for i, (key, mean) in enumerate(rows))
    )
    run(f"reconcile fc.csv --hierarchy fc.csv {OLS}")
    result = pd.read_parquet("out.parquet").set_index("unique_id")["ets/ols"]
    assert_allclose(result[["total", "a", "b"]], [97, 33, 64])


def test_bounds(run):
    Path("in.csv").write_text("unique_id,ds,m\ntotal,1,100\na,1,30\nb,1,61\n")
    Path("h.csv").write_text("parent,child\ntotal,a\ntotal,b\n")
    Path("bounds.csv").write_text("unique_id,lower,upper\ntotal,-Inf,93\na,0,\n")
    run(f"reconcile in.csv --hierarchy h.csv --bounds bounds.csv {OLS}")
    assert_allclose(pd.read_parquet("out.parquet")["m/ols"], [93, 31, 62])


def test_hierarchies_with_weights_and_levels(tmp_path):
    def hierarchy(name, text):
        (tmp_path / name).write_text(text)
        return hierarchies.read(tmp_path / name, reading.Dialect())

    edges = hierarchy("h.csv", "parent,child,weight,level\n,T,,net\nT,a,1,part\nT,b,-1,part\n")
    assert (edges.aggregate([5, 2])[0], edges.levels) == (3, {"net": ("T",), "part": ("a", "b")})
    assert hierarchy("h.json", '{"T": {"a": 1, "b": -1}}').aggregate([5, 2])[0] == 3
    assert hierarchy("S.csv", "unique_id,level,a,b\nT,net,1,-1\na,part,1,0\nb,part,0,1\n") == edges
    assert hierarchy("S.csv", "unique_id,level,a,b\nT,net,1,1\n").levels == {"net": ("T",), "leaves": ("a", "b")}
    from_r = nixtla_hierarchy(TREE)[0].set_index("unique_id").rename_axis(None).to_csv(quoting=2)
    assert (hierarchy("S.csv", from_r).summing_matrix != TREE.summing_matrix).nnz == 0
    with pytest.raises(ValueError, match="upside down"):
        hierarchy("h.json", '{"a": ["total"], "b": ["total"]}')


@pytest.mark.parametrize(
    "h",
    [
        cc.Hierarchy.from_keys({"s": [*"AAB"], "i": [1, 2, 1]}, [["s"], ["i"], ["s", "i"]]),
        cc.Hierarchy.from_constraints([[0, 1, -1, -0.5]], [7, 8, 9, 10]),
        TREE.cross(cc.Hierarchy.temporal([2, 1], "mean")),
    ],
)
def test_a_saved_hierarchy_comes_back_whole(h, tmp_path):
    h.save(path := tmp_path / "h.json")
    assert cc.Hierarchy.load(path) == hierarchies.read(path, reading.Dialect()) == h
    path.write_text(json.dumps(json.loads(path.read_text()) | {"sums": {"x": {"y": 1}}}))
    with pytest.raises(ValueError, match=re.escape(path.name)):
        cc.Hierarchy.load(path)


def test_a_slip_in_a_hierarchys_file_does_not_pass_for_a_node_without_forecasts(run):
    Path("in.csv").write_text("unique_id,ds,m\ntotal,1,100\na,1,30\nb,1,61\n")
    Path("h.csv").write_text("parent,child\ntotal,a\nTotal,b\n")
    assert "both 'total' and 'Total'" in run(f"reconcile in.csv --hierarchy h.csv {OLS}", 2)
    Path("h.csv").write_text("parent,child\ntotal,a\ntotl,b\n")
    assert "no forecasts of 'totl'" in run(f"reconcile in.csv --hierarchy h.csv {OLS}")


def test_accents_stored_in_two_ways_name_one_series(tmp_path):
    assert read(tmp_path, "unique_id,ds,y\n\xe9,1,1\ne\u0301,2,2\n")["unique_id"] == ["\xe9"] * 2


def test_the_machines_locale_and_zone_do_not_matter(tmp_path):
    (tmp_path / "in.csv").write_text("unique_id,ds,m\ntotal,31 Mar 2024 02:30,3\na,31 Mar 2024 02:30,1\n")
    (tmp_path / "h.json").write_text('{"total": ["a"]}')
    command = [sys.executable, "-m", "cohercast", "reconcile", "in.csv", "--hierarchy", "h.json", "--method", "ols"]
    variables = os.environ | {"LC_ALL": "th_TH.UTF-8", "TZ": "Europe/Berlin"}
    assert b"a,2024-03-31 02:30:00,1," in subprocess.check_output(command, cwd=tmp_path, env=variables)
