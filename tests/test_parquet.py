"""Parquet in and out."""

import pyarrow as pa
import pyarrow.parquet as pq

from toolkit.corpus import parquet
from toolkit.corpus.source import Source


def test_row_groups_are_read_alone_and_keep_their_row_numbers(tmp_path):
    pq.write_table(pa.table({"text": list("abcdefg")}), tmp_path / "in.parquet", row_group_size=3)
    (file,) = Source(tmp_path / "in.parquet").files
    assert [rows for rows, _ in parquet.row_groups(file)] == [3, 3, 1]
    for groups, expected in [(range(1, 2), [4, 5, 6]), (range(1, 3), [4, 5, 6, 7]), (range(0), [])]:
        with file.open() as binary:
            found = [(row.line, row.fields["text"]) for row in parquet.read(file, binary, groups)]
        assert found == [(line, " abcdefg"[line]) for line in expected]
