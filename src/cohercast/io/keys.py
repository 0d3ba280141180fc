"""Tables whose series are named by several columns of keys, such as those of R's fable."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from cohercast.frames import keyed
from cohercast.frames.columns import ID, Frame, encode


def nodes(frame: Frame, keys: Sequence[str]) -> tuple[list[keyed.Keys], np.ndarray]:
    """The combinations of keys that occur, and each row's position among them."""
    columns, codes = [frame.coded(key) for key in keys], np.zeros(len(frame.table), np.int64)
    for column in columns:
        codes = encode(pa.array(codes * len(column.distinct) + column.codes)).codes.astype(np.int64)
    firsts = np.unique(codes, return_index=True)[1]
    return list(
        zip(*(column.distinct.take(column.codes[firsts]).to_pylist() for column in columns), strict=True)
    ), codes


def with_ids(frame: Frame, keys: Sequence[str]) -> Frame:
    distinct, codes = nodes(frame, keys)
    table = frame.table.to_native().add_column(0, ID, pa.array(keyed.node_names(keys, distinct)).take(codes))
    return Frame(table, frame.source, frame.lines)
