"""Peak memory of `toolkit label` on the inputs that cost the most within each format's limits. Linux only.

python -m bench worst-inputs tiny
python -m bench worst-inputs tiny --only parquet
"""

import gzip
import os
import tempfile
import zipfile
from collections.abc import Callable, Iterable
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from bench.shared.made_up import bundle_named
from bench.shared.measuring import run_toolkit
from bench.shared.report import print_table
from toolkit.corpus.inputs import ROW_BYTES, ROW_CONTAINERS
from toolkit.corpus.tables import MOST_COLUMNS
from toolkit.corpus.writing import write_rows

RESULTS = {0: "labelled", 3: "error rows"}  # by exit status
MIB = 1 << 20
FULL = ROW_BYTES - 1000  # the bytes that a row has beside its short text
WIDE_TEXT = "\U0001f600" + "a" * FULL  # One emoji makes Python store every character in 4 bytes.
NESTED = "[[[]]],"  # JSON that takes the most memory once parsed
NESTED_LISTS = pa.list_(pa.list_(pa.int8()))
OBJECT = '{"ab":"cd"},'
STRING = '"ab",'


def text(path: Path, head: str, row: str, rows: int, tail: str = "") -> None:
    """Write a gzipped file in which `row` is repeated."""
    path.write_bytes(gzip.compress(head.encode()) + gzip.compress(row.encode()) * rows + gzip.compress(tail.encode()))


def parquet(path: Path, column: Any, **options: Any) -> None:
    """Write short texts beside `column`."""
    table = pa.table({"text": ["good"] * len(column), "other": column})
    pq.write_table(table, path, compression="zstd", store_schema=False, **options)


def workbook(path: Path, part: str, before: str, pieces: Iterable[str]) -> None:
    """Write a workbook of one row, with `pieces` put into one of its parts."""
    write_rows(small := path.with_stem("small"), [{"text": "good"}])
    with zipfile.ZipFile(small) as source, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as target:
        for name in source.namelist():
            head, mark, tail = source.read(name).decode().partition(before)
            with target.open(name, "w") as binary:
                binary.writelines(
                    piece.encode() for piece in chain([head], pieces if part in name else [], [mark, tail])
                )


def json_row(value: str) -> str:
    """Return a line of JSON with a short text beside `value`."""
    return f'{{"text": "good", "other": {value}}}\n'


def nested(size: int) -> str:
    """Return a line of JSON with about `size` bytes of empty lists."""
    return json_row(f"[{NESTED * (size // len(NESTED))}[]]")


HEADER = ",".join(["text", *(f"c{index}" for index in range(1, MOST_COLUMNS))]) + "\n"
LONG_CELL = f'<c t="inlineStr"><is><t>{WIDE_TEXT[:32_000]}</t></is></c>'
CASES: dict[str, Callable[[Path], None]] = {
    "one short row.jsonl.gz": lambda path: text(path, "", json_row("1"), 1),
    "texts at the row limit.txt.gz": lambda path: text(path, "", WIDE_TEXT.replace("aaaa", "the ") + "\n", 6),
    "words at the row limit.txt.gz": lambda path: text(path, "", WIDE_TEXT + "\n", 3),
    "values at the row limit.jsonl.gz": lambda path: text(path, "", json_row(f'"{WIDE_TEXT}"'), 6),
    "empty lists at the row limit.jsonl.gz": lambda path: text(path, "", nested(FULL), 3),
    "empty lists at the row limit.json.gz": lambda path: text(path, "[", nested(FULL) + ",", 3, '"good"]'),
    "the most objects in a row.jsonl.gz": lambda path: text(
        path, "", json_row(f"[{OBJECT * (ROW_CONTAINERS - 2)}0]"), 6
    ),
    "short strings at the row limit.jsonl.gz": lambda path: text(path, "", json_row(f"[{STRING * (FULL // 5)}0]"), 6),
    "many rows of empty lists.jsonl.gz": lambda path: text(path, "", nested(100_000), 700),
    "cells at the row limit.csv.gz": lambda path: text(path, "text,other\n", f"good,{WIDE_TEXT}\n", 6),
    "the most columns.csv.gz": lambda path: text(path, HEADER, "good" + ",ab" * (MOST_COLUMNS - 1) + "\n", 100),
    "20 million cells in a row.csv.gz": lambda path: text(path, "id,text\n1,good", "," * 1_000_000, 20),
    "a repeated value at the row limit.parquet": lambda path: parquet(
        path, pa.DictionaryArray.from_arrays([0] + [1] * 20, ["short", WIDE_TEXT])
    ),
    "400 random values of 1 MiB in a page.parquet": lambda path: parquet(path, [os.urandom(MIB) for _ in range(400)]),
    "long lists of zeros.parquet": lambda path: parquet(path, [[]] + [[0] * 1_000_000] * 17),
    "lists of empty lists.parquet": lambda path: parquet(
        path, pa.array([[[]] * 5_000_000], NESTED_LISTS).take([0] * 4)
    ),
    "rows at the row limit.xlsx": lambda path: workbook(
        path, "sheet1", "</sheetData>", repeat(f"<row>{LONG_CELL * 500}</row>", 6)
    ),
    "styles at their limit.xlsx": lambda path: workbook(path, "styles", "</cellXfs>", repeat("<xf/>" * 200_000, 32)),
}


def main(bundle: str, only: str = "") -> None:
    """Label each input into its own format. `only` picks the inputs whose names contain it."""
    with tempfile.TemporaryDirectory() as folder:
        bundle = bundle_named(bundle, folder)

        def measure(name: str) -> list[str]:
            with tempfile.TemporaryDirectory() as scratch:
                CASES[name](corpus := Path(scratch, name))
                run = run_toolkit("label", corpus, "--bundle", bundle, "-q", check=False)
            return [name, f"{run.peak_mb:,.0f}", RESULTS.get(run.status, "refused")]

        print_table(["input", "peak MB", "result"], (measure(name) for name in CASES if only in name))
