"""Input past a limit is refused without being read whole."""

import gzip
import json
import os
import subprocess
import sys
import zipfile

import pytest

from toolkit import ToolkitError
from toolkit.corpus import inputs, jsonl, workbook
from toolkit.corpus.inputs import NESTING, ROW_BYTES
from toolkit.corpus.source import Source
from toolkit.corpus.writing import write_rows

CAPPED = """
import resource, sys
from toolkit import ToolkitError
from toolkit.corpus.scan import sample_rows
from toolkit.corpus.source import Source
resource.setrlimit(resource.RLIMIT_DATA, (800 << 20, 800 << 20))
for path in sys.argv[1:]:
    try:
        sample_rows(Source(path), 1)
    except ToolkitError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_a_row_of_four_gigabytes_is_refused_under_a_memory_cap(tmp_path):
    starts = {"a.jsonl": b'{}\n{"text": "', "a.json": b'[\n{"text": "', "a.txt": b"ok\n", "a.csv": b'id,text\n1,"'}
    starts["lines.csv"] = starts["a.csv"]
    for name, start in starts.items():
        filling = (b"a" * 1023 + (b"\n" if name == "lines.csv" else b"a")) * 1024
        (tmp_path / f"{name}.gz").write_bytes(gzip.compress(start) + gzip.compress(filling) * 4096)
    command = [sys.executable, "-c", CAPPED, *tmp_path.iterdir()]
    done = subprocess.run(
        command, env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=subprocess.PIPE, text=True, check=True
    )
    assert done.stdout.count(f"line 2: the row is over the limit of {ROW_BYTES >> 20} MiB") == len(starts)


@pytest.mark.parametrize("name", ["jsonl", "json", "csv", "parquet"])
def test_a_book_is_within_the_limit(tmp_path, name):
    rows = [{"id": "1", "text": "A line of a long book.\n" * 200_000}, {"id": "2", "text": "ok"}]
    write_rows(path := tmp_path / f"in.{name}", rows)
    assert [row.fields for row in Source(path).rows()] == rows


def test_nesting(tmp_path):
    lines = ['{"a": ' + "[" * levels + "]" * levels + "}" for levels in (NESTING - 1, NESTING, 100_000)]
    (path := tmp_path / "in.jsonl").write_text("\n".join([json.dumps({"text": "[{" * 2000}), *lines]))
    assert ["500 levels" in row.problem for row in Source(path).rows()] == [False, False, True, True]
    path.write_text(f"[{lines[-1]}]")
    with pytest.raises(ToolkitError, match="line 1: the row nests too deeply"):
        list(Source(path).rows())


def test_a_row_with_too_many_lists_is_an_error_row(tmp_path, monkeypatch):
    for module in (inputs, jsonl):
        monkeypatch.setattr(module, "ROW_CONTAINERS", 10)
    rows = [{"text": '\\"[{' * 20, "lists": [[1]] * count} for count in (8, 9)]
    for name in ("in.jsonl", "in.json", "in.parquet"):
        write_rows(tmp_path / name, rows)
        within, beyond = Source(tmp_path / name).rows()
        assert (within.fields, beyond.fields) == (rows[0], None)
        assert "more lists and objects than the limit" in beyond.problem


def test_a_workbook_that_unpacks_too_far(tmp_path, monkeypatch):
    monkeypatch.setattr(workbook, "_UNPACKED_BYTES", 1000)
    with zipfile.ZipFile(path := tmp_path / "in.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", " " * 2000)
    with pytest.raises(ToolkitError, match="unpacks to over the limit"):
        list(Source(path).rows())
