"""Files of format version 1 stay readable, and damaged ones are refused within bounded memory."""

import hashlib
import json
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cohercast as cc
from cohercast.io import hierarchies, reading

FIXTURES = Path(__file__).parent / "fixtures"
STATES = ("tuned", "mint", "windowed", "frames")
# Stored intervals came from 1,000 bootstrap draws, which are now a closed form. This is two standard errors of a width.
BOOTSTRAP_NOISE = 2 / np.sqrt(2 * 1000)
JUNK = st.sampled_from(
    [None, True, -1, 0, 1, 3, 2**31 - 1, 2**70, 1e300, "", "auto", [], [2**31 - 1], [[]], {}, ["a"] * 3]
)


def test_a_version_1_result_gives_the_tables_that_it_holds():
    document, summary = (
        json.loads((FIXTURES / "result.v1.json").read_text()),
        cc.Summary.load(FIXTURES / "result.v1.json"),
    )
    assert summary.counts() == document["counts"]
    for table in ("overall", "models", "bands", "strata", "correlations"):
        for row, stored in zip(getattr(summary, table)().rows(), document[table], strict=True):
            labels = [key for key, value in stored.items() if isinstance(value, str)]
            assert [row.pop(key) for key in labels] == [stored.pop(key) for key in labels]
            expected = {key: np.nan if value is None else value for key, value in stored.items()}
            for lower in [key for key in stored if key.endswith("lower")]:
                ends = lower, lower.replace("lower", "upper")
                found, drawn = ([cells.pop(end) for end in ends] for cells in (row, expected))
                assert sum(found) == pytest.approx(sum(drawn), rel=1e-12, nan_ok=True)
                assert np.ptp(found) == pytest.approx(np.ptp(drawn), rel=BOOTSTRAP_NOISE, nan_ok=True)
            assert row == pytest.approx(expected, rel=1e-12, nan_ok=True)
    assert summary.models()["mse"].tolist() == [row["mse"] for row in document["models"]]
    assert cc.compare(summary, summary).passed


def spoil(document, data):
    """Replace or remove one value, at any depth."""
    key = data.draw(st.sampled_from(list(document) if isinstance(document, dict) else range(len(document))))
    if isinstance(document[key], dict | list) and document[key] and data.draw(st.integers(0, 9)):
        spoil(document[key], data)
    elif data.draw(st.integers(0, 5)):
        document[key] = data.draw(JUNK)
    else:
        del document[key]


def read_or_refuse(read, path):
    """The reader's result, or None if it named the file in a ValueError; either way in little memory."""
    tracemalloc.start()
    try:
        result, message = read(path), path.name
    except ValueError as error:
        result, message = None, str(error)
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert path.name in message
    assert peak < 20e6
    return result


@settings(max_examples=400, deadline=10_000)
@given(st.sampled_from(STATES), st.data())
def test_states_with_a_valid_checksum_and_false_contents(tmp_path_factory, name, data):
    content = (FIXTURES / f"{name}.v1.state").read_bytes()[:-32]
    end = 32 + struct.unpack_from("<Q", content, 24)[0]
    header, arrays = json.loads(content[32:end]), np.frombuffer(content[end:]).copy()
    if data.draw(st.booleans()):
        spoil(header, data)
    else:
        arrays[-data.draw(st.integers(1, len(arrays)))] = data.draw(st.sampled_from([np.nan, -1, 0, 2, 1e18, np.inf]))
    text = json.dumps(header).encode()
    body = content[:24] + struct.pack("<Q", len(text)) + text + arrays.tobytes()
    path = tmp_path_factory.getbasetemp() / "forged.state"
    path.write_bytes(body + hashlib.sha256(body).digest())
    if (r := read_or_refuse(cc.OnlineReconciler.load, path)) and not r.settings.window:
        base, observed, regressors = (np.ones((9, *shape)) for shape in r._model.call_shapes)
        assert r.run(base, observed, regressors=regressors).quantile(0.9).shape == base.shape


@settings(max_examples=150, deadline=10_000)
@given(st.sampled_from([1, 2]), st.data())
def test_results_with_false_contents(tmp_path_factory, version, data):
    document = json.loads((FIXTURES / f"result.v{version}.json").read_text())
    document = {key: document[key] for key in ("format", "version", "settings", "model_names", "sums")}
    spoil(document, data)
    path = tmp_path_factory.getbasetemp() / "forged.json"
    path.write_text(json.dumps(document))
    if summary := read_or_refuse(cc.Summary.load, path):
        assert repr(summary).startswith("Windows of")


names = st.sampled_from(["a", "b", "c", "d", "1", "", "unique_id", "parent", "child", "0", '"', "nan"])
tables = st.lists(st.lists(names, max_size=4).map(",".join), max_size=6).map("\n".join)


@settings(max_examples=150, deadline=10_000)
@given(
    st.tuples(
        st.just("h.json"),
        (st.dictionaries(names, st.lists(names) | JUNK) | JUNK).map(json.dumps) | st.just("[" * 10**5),
    )
    | st.tuples(
        st.just("h.csv"), st.builds("{}\n{}".format, st.sampled_from(["parent,child", "unique_id,a,b", ""]), tables)
    )
)
def test_hierarchy_files(tmp_path_factory, named):
    path = tmp_path_factory.getbasetemp() / named[0]
    path.write_text(named[1])
    if h := read_or_refuse(lambda path: hierarchies.read(path, reading.Dialect()), path):
        assert h.aggregate(np.ones(len(h.leaves))).shape == (len(h.nodes),)


def test_a_newer_result_is_refused(tmp_path):
    (tmp_path / "new.json").write_text('{"format": "cohercast result", "version": 3}')
    with pytest.raises(ValueError, match="newer"):
        cc.Summary.load(tmp_path / "new.json")
