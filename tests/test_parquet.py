"""Parquet in and out."""

import datetime
import json

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.corpora import extended, fields_in
from toolkit import ToolkitError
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


def described(path, columns="*"):
    """The types and values that DuckDB finds."""
    found = duckdb.sql(f"SELECT {columns} FROM '{path}'")
    return list(map(str, found.types)), found.project("COLUMNS(*)::VARCHAR").fetchall()


@pytest.mark.parametrize("nested", [False, True])
def test_int96_times_keep_their_type_and_far_dates(tmp_path, nested):
    times = [datetime.datetime(9999, 12, 31, 23, 59, 59, 999999), datetime.datetime(1, 1, 1, 3), None]
    table = pa.table({"text": list("abc"), "valid_to": [[{"at": time}] for time in times] if nested else times})
    pq.write_table(table, corpus := tmp_path / "in.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    output = extended(corpus)
    assert described(output, "valid_to") == described(corpus, "valid_to")
    assert pq.read_metadata(output).schema.column(1).physical_type == "INT96"
    assert "9999-12-31 23:59:59.999999" in str(fields_in(corpus)[0])


def test_int96_nanoseconds_are_kept(tmp_path):
    table = pa.table({"at": pa.array([1_700_000_000_123_456_789], pa.timestamp("ns"))})
    pq.write_table(table, corpus := tmp_path / "in.parquet", use_deprecated_int96_timestamps=True)
    assert pq.read_table(extended(corpus))["at"].equals(table["at"])
    assert fields_in(corpus) == [{"at": "2023-11-14 22:13:20.123456789"}]


@pytest.mark.parametrize("version", ["V1", "V2", "NONE"])
def test_logical_types_come_back(tmp_path, version):
    values = ["'POINT(1 2)'::GEOMETRY('OGC:CRS83')", "uuid()", "'[1]'::JSON", "TIMETZ '12:00:00+00'", "MAP {'a': 1.5}"]
    columns = ", ".join(f"{value} AS c{index}" for index, value in enumerate(values))
    corpus = tmp_path / "in.parquet"
    duckdb.sql(f"COPY (SELECT {columns}) TO '{corpus}' (GEOPARQUET_VERSION '{version}')")
    output = extended(corpus)
    assert described(output, "c0, c1, c2, c3, c4") == described(corpus)
    before, after = (pq.read_metadata(path).schema.column(0).logical_type.type for path in (corpus, output))
    assert after == before
    assert len(fields_in(corpus)) == 1
    assert described(extended(corpus, keep=["c1"]), "c1") == described(corpus, "c1")


def test_metadata_is_kept_and_is_true_of_the_new_columns(tmp_path):
    features = {"text": {"dtype": "string", "_type": "Value"}, "label": {"names": ["no", "yes"], "_type": "ClassLabel"}}
    metadata = {
        "huggingface": json.dumps({"info": {"features": features}, "fingerprint": "1"}),
        "org.apache.spark.sql.parquet.row.metadata": "{}",
        "org.apache.spark.legacyDateTime": "",
        "licence": "CC0",
    }
    unknown = {b"ARROW:extension:name": b"shop.code", b"ARROW:extension:metadata": b"v2"}
    schema = pa.schema([pa.field("text", pa.string(), metadata=unknown), ("label", pa.int64())], metadata)
    pq.write_table(pa.table([["ok"], [1]], schema=schema), corpus := tmp_path / "in.parquet")
    found = pq.read_schema(extended(corpus))
    assert set(found.metadata) == {b"huggingface", b"org.apache.spark.legacyDateTime", b"licence"}
    assert found.field("text").metadata == unknown
    added = {"pred_label": {"dtype": "string", "_type": "Value"}, "pred_score": {"dtype": "double", "_type": "Value"}}
    assert json.loads(found.metadata[b"huggingface"]) == {"info": {"features": features | added}}
    found = pq.read_schema(extended(corpus, keep=["label"]))
    assert list(json.loads(found.metadata[b"huggingface"])["info"]["features"]) == ["label", *added]


def test_a_long_repeated_value_is_decoded_a_few_rows_at_a_time(tmp_path):
    column = pa.DictionaryArray.from_arrays([0] * 20 + [1] * 100, ["short", "x" * (1 << 20)])
    pq.write_table(pa.table({"text": column}), corpus := tmp_path / "in.parquet", store_schema=False)
    before = pa.total_allocated_bytes()
    assert max(pa.total_allocated_bytes() for _ in Source(corpus).rows()) - before < 40 << 20


def test_pages_too_large_to_hold_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_INPUT_GROUP_BYTES", 100_000)
    monkeypatch.setattr(parquet, "_PAGE_BYTES", 50_000)
    table = pa.table({"text": [f"{index:1000}" for index in range(200)]})
    pq.write_table(
        table, corpus := tmp_path / "in.parquet", use_dictionary=False, write_batch_size=1, data_page_size=9000
    )
    assert len(fields_in(corpus)) == 200
    pq.write_table(table, corpus)
    with pytest.raises(ToolkitError, match="smaller row groups"):
        fields_in(corpus)


def test_categorical_columns_keep_their_categories_and_order(tmp_path):
    sizes = pa.DictionaryArray.from_arrays([2, 0, None] * 400, ["small", "unused", "large"], ordered=True)
    pq.write_table(pa.table({"size": sizes}), corpus := tmp_path / "in.parquet", row_group_size=500)
    assert pq.read_table(extended(corpus))["size"].combine_chunks().equals(sizes)
    assert [row["size"] for row in fields_in(corpus)] == sizes.to_pylist()
