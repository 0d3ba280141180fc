import json
import os
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose

import cohercast as cc
from benches.synthetic import TREE, cross_validation, nixtla_hierarchy
from tests.conftest import EDGES


def test_scoring_imports_nothing_that_only_reconciling_needs(tmp_path):
    cross_validation(TREE, 3, 8)[0].to_csv(tmp_path / "cv.csv")
    program = """
import sys, scipy.special  # which scoring needs, and which loads scipy.linalg itself
before = set(sys.modules)
from cohercast.cli import main
main()
print(*set(sys.modules) - before)
"""
    loaded = subprocess.check_output([sys.executable, "-c", program, "score", tmp_path / "cv.csv"], text=True).split()
    assert "cohercast.evaluation.summary" in loaded
    assert not {"scipy.linalg", "scipy.sparse", "cohercast.reconciliation", "dask", "matplotlib"} & set(loaded)


def test_every_form_of_hierarchy_and_file_gives_the_frame_apis_result(run):
    cv, _ = cross_validation(TREE, 30, 2)
    cv.to_csv("cv.csv")
    cv.to_parquet("cv.parquet")
    nixtla_hierarchy(TREE)[0].to_csv("S.csv", index=False)
    pd.DataFrame([(None, "total"), *((p, c) for p in EDGES for c in EDGES[p])], columns=["Parent", "Child"]).to_csv(
        "edges.csv", index=False
    )
    expected = cc.frames.reconcile_online(cv, TREE, level=[80, 95])
    for source, hierarchy, output in [
        ("cv.csv", "tree.json", "a.csv"),
        ("cv.parquet", "S.csv", "b.parquet"),
        ("cv.csv", "edges.csv", "c.csv"),
    ]:
        run(f"reconcile {source} --hierarchy {hierarchy} -o {output}")
        result = pd.read_parquet(output) if "parquet" in output else pd.read_csv(output, parse_dates=["ds", "cutoff"])
        pd.testing.assert_frame_equal(result, expected, check_dtype=False)
    assert run("reconcile cv.csv --hierarchy tree.json --method ols").startswith("unique_id,ds,cutoff,y,m,m/ols\n")


def wide(rows=400):
    rng = np.random.default_rng(0)
    values = (2000 + 900 * np.sin(np.arange(rows))[:, None] + 90 * rng.normal(size=(rows, 2))).round(2)
    values[50:51, 0] = np.nan
    return pd.DataFrame(values, pd.date_range("2024-01-01", periods=rows, freq="6h", name="time"), ["north", "south"])


SPELLINGS = {
    "continental": lambda f: f.to_csv(sep=";", decimal=",", date_format="%d.%m.%Y %H:%M"),
    "american": lambda f: f.map("{:,.2f}".format).to_csv(date_format="%m/%d/%y %I:%M %p"),
    "titled": lambda f: "\ufeffLoad report,,\r\n,,\r\n" + f.to_csv(lineterminator="\r\n", na_rep="#N/A") + ",,\r\n",
    "bare title": lambda f: "Load report\n\n" + f.to_csv(sep="\t"),
    "appended to on Windows": lambda f: f[:50].to_csv() + f[50:].to_csv(header=False, lineterminator="\r\n"),
    "shuffled": lambda f: f.sample(frac=1, random_state=0).iloc[:, ::-1].to_csv(date_format="%d %b %Y %H:%M:%S"),
    "zoned": lambda f: f.tz_localize("UTC").tz_convert("Europe/Paris").to_csv(),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_file_as_a_spreadsheet_saves_it_gives_the_clean_result(spelling, run, tmp_path):
    wide().to_parquet("clean.parquet")
    (tmp_path / "saved [1].csv").write_text(SPELLINGS[spelling](wide()), newline="")
    assert run(["score", "saved [1].csv", "--horizon", "24"]) == run("score clean.parquet --horizon 24")


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (
            wide(48).to_csv(date_format="%d/%m/%Y %H:%M"),
            "",
            "column 'time', row 6: '02/01/2024 00:00' may have its day or its month first",
        ),
        (wide(48).round().map("{:,.0f}".format).to_csv(sep=";"), "", "row 2: '2,011' may be in thousands"),
        (
            wide().to_csv().replace("\n2024-01-02 00:00:00,", "\n2024-01-02 00:00:00,x"),
            "",
            "column 'north', row 6: 'x.*' is not a number",
        ),
        (wide().to_csv().replace("2024-01-02 00:00:00", "soon"), "", "column 'time', row 6: 'soon' is not a time"),
        (wide().to_csv().replace("2024-01-02 00", "2024-01-02 06"), "", "row 7 repeats.*2024-01-02 06:00:00.*UTC"),
        (wide().to_csv().replace("south", "north"), "", "more than one column 'north'"),
        (wide(40).to_csv(), "", "spans 40 times"),
        (wide().to_csv(), "--forecast-prefix f_", "no column 'f_north'"),
        (wide().to_csv(), "--json in.csv", "would be overwritten"),
        (wide().to_csv(), "--colour", "No such option"),
        ("", "", "no rows"),
        (wide().to_csv(header=False), "", "row 1 holds data, but no row above it names every column"),
        (wide().to_csv().replace("north", ""), "", "row 2 holds data"),
        (wide(30_000).to_csv().replace("\n2043-01-01 00", '\n"2043-01-01 00'), "", "row 27762 opens a quote"),
        (wide().to_csv(), "--encoding klingon", "--encoding.*klingon"),
        ("tid,størrelse\n1,2\n".encode("latin-1"), "", "--encoding"),
    ],
    ids=lambda value: "" if len(value) > 60 else None,
)
def test_a_mistake_is_one_line_that_names_it(text, options, message, run, tmp_path):
    (tmp_path / "in.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    assert re.search(message, run(f"score in.csv --horizon 24 {options}", 2))


@pytest.mark.parametrize(("name", "encoding"), [("in.csv", "cp1252"), ("in.csv", "UTF-16"), ("in.csv.gz", "shift_jis")])
def test_any_named_encoding_gives_the_clean_result(name, encoding, run):
    frame = wide().rename(columns={"north": "北" if encoding == "shift_jis" else "Nord €"})
    frame.to_csv("clean.csv", encoding="utf-8")
    frame.to_csv(name, encoding=encoding)
    run(f"score {name} --horizon 24 --encoding {encoding} --instances read.parquet")
    run("score clean.csv --horizon 24 --instances expected.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet("read.parquet"), pd.read_parquet("expected.parquet"))


def test_result_folders_are_scored_and_compared(run, rng, tmp_path):
    series = (np.sin(np.arange(1500))[:, None] + 0.5 * rng.normal(size=(1500, 3))).astype("f")
    true = sliding_window_view(series, 24, axis=0).swapaxes(1, 2)
    for name, error in (("good", 0.3), ("bad", 0.4)):
        os.mkdir(name)
        np.save(f"{name}/true.npy", true)
        np.save(f"{name}/pred.npy", true + np.float32(error * rng.normal(size=true.shape)))
        run(f"score {name} --json {name}.json --instances {name}.parquet")
    expected = cc.score(true[:-24], true[24:], np.load("bad/pred.npy")[24:], axis=1)
    assert_allclose(pd.read_parquet("bad.parquet")["forecast-lur"], expected.lur.ravel(), rtol=1e-9)
    assert "Passed" in run("compare bad.json good.json")
    assert "Failed" in run("compare good.json bad.json --markdown summary.md", 1)
    assert "| forecast | overall |" in (tmp_path / "summary.md").read_text()
    run("score good --segment 6 --json other.json")
    assert "settings differ" in run("compare good.json other.json", 2)
    np.save("bad/true.npy", true[::-1])
    assert "does not follow" in run("score bad", 2)


def test_names_stay_text_in_reports_and_csv(run, tmp_path):
    h = cc.Hierarchy.from_edges({"=SUM(A1)": ["<script>$\\x$", "_N/A"]})
    cv, _ = cross_validation(h, 60, 12, 6, ['@<img src="x">', "M", "m"])
    cv.to_parquet("cv.parquet")
    (tmp_path / "h.json").write_text(json.dumps({h.nodes[0]: h.leaves}))
    run("reconcile cv.parquet --hierarchy h.json -o out.csv --report a.html")
    run("score cv.parquet --report b.html")
    result = pd.read_csv("out.csv")
    assert result["unique_id"].unique().tolist() == ["'=SUM(A1)", *h.leaves]
    assert list(result)[4:7] == ['\'@<img src="x">', "M", "m"]
    for name, pictures in (("a.html", 12), ("b.html", 4)):
        page = (tmp_path / name).read_text()
        assert page.count("<img") == page.count('src="data:image/png') == pictures
        assert "<script" not in page
        assert page.index("&lt;img src=") < page.index("<img")  # the findings come first


def test_a_missing_extra_says_what_to_install(run, monkeypatch):
    wide().to_excel("in.xlsx")
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    assert 'pip install ".[cli]"' in run("score in.xlsx --horizon 24", 2)


def test_demo_and_version(run):
    assert re.search(r"k48 +\d+", run("demo"))
    assert run("--version") == f"cohercast {cc.__version__}\n"


def test_raw_public_files(run, data):
    options = ["--horizon", "96", "--actual-prefix", "actual_", "--forecast-prefix", "forecast_", "--json", "r.json"]
    run(["score", str(data / "load_california_raw.csv"), *options])
    gaps = sliding_window_view(pd.read_csv(data / "load_california_raw.csv").filter(like="actual").isna(), 192, axis=0)
    assert cc.Summary.load("r.json").counts()["with_gaps"] == gaps.any(axis=-1).sum() > 0
    assert re.search("repeats.*02:00:00.*UTC", run(["score", str(data / "load_pjm_untidy.csv"), "--horizon", "96"], 2))


@pytest.mark.parametrize(("frequency", "spelling"), [("D", "%Y%m%d"), ("MS", "%Y%m"), ("QS", None), ("MS", "%b %Y")])
def test_compact_dates(frequency, spelling, run):
    frame = wide(200).set_axis(pd.date_range("1970-01-01", periods=200, freq=frequency))
    frame.to_parquet("clean.parquet")
    frame.set_axis(frame.index.strftime(spelling) if spelling else frame.index.to_period("Q")).to_csv("in.csv")
    assert run("score in.csv --horizon 12") == run("score clean.parquet --horizon 12")


def test_faults_and_quotes_far_down_a_file_are_seen(run, tmp_path):
    rows = "".join(f"a,{t},{t % 7}\n" for t in range(30_000))
    (tmp_path / "in.csv").write_text("unique_id,ds,y\n" + rows + '"a",30000,"1"\n')
    assert "29,954 instances, 0 with gaps" in run("score in.csv --horizon 24")
    (tmp_path / "in.csv").write_text("unique_id,ds,y\n" + rows + "a,30000,1,5\n")
    assert "30002" in run("score in.csv --horizon 24", 2)
    (tmp_path / "in.csv").write_text("unique_id,ds,y,sales\n" + rows)
    assert "both 'sales' and 'y'" in run("score in.csv --horizon 24 --target-column sales", 2)
