"""Reading and writing JSON Lines with no model, beside a bare orjson loop that adds the same fields.

python -m bench.jsonl corpus.jsonl
"""

import tempfile
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import orjson
import typer
from toolkit.corpus.sink import open_sink
from toolkit.jobs.columns import Columns

from bench.common import print_table, read_rows, setting, timed, write_rows
from toolkit.corpus.output import Output
from toolkit.corpus.source import Source
from toolkit.scoring.decisions import Prediction

ANSWER = Prediction("positive", 0.91234567, {"negative": 0.08765433, "positive": 0.91234567})


def bare(corpus: Path, output: Path) -> None:
    with corpus.open("rb") as lines, output.open("wb") as file:
        for line in lines:
            row = orjson.loads(line)
            row["pred_label"], row["pred_score"], row["pred_scores"] = ANSWER.label, ANSWER.score, ANSWER.scores
            file.write(orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE))


def ours(corpus: Path, output: Path, survey: bool = False) -> None:
    """With checkpoints, and with the output synced to disk, which the bare loop does without."""
    source, columns = Source(corpus), Columns("pred", None, corpus.name)
    if survey:
        source.survey(512, columns.marker, columns.check)
    rows = source.rows()
    with open_sink(Output(source, output), {}, overwrite=True) as sink:
        while lines := [columns.line(row, ANSWER) for row in islice(rows, 2000)]:
            sink.write(b"".join(lines), None)
        sink.finish(None, NotImplemented)


def main(corpus: Path, rows: int = 500_000, rounds: int = 3) -> None:
    runs = {"bare orjson loop": (bare,), "toolkit": (ours,), "toolkit, with the first pass": (ours, True)}
    with tempfile.TemporaryDirectory() as folder:
        source, output = (
            write_rows(Path(folder) / "in.jsonl", islice(cycle(read_rows(corpus)), rows)),
            Path(folder) / "out",
        )
        times = [[timed(job, source, output, *rest) for job, *rest in runs.values()] for _ in range(rounds)]
        print(f"{corpus}, {source.stat().st_size // rows} bytes a row. {setting('orjson', 'msgspec')}\n")
    seconds = [median(each) for each in zip(*times, strict=True)]
    table = [[name, f"{rows / s:,.0f}", f"{seconds[0] / s:.2f}"] for name, s in zip(runs, seconds, strict=True)]
    print_table(["", "rows/s", "of the bare loop's rate"], table)


if __name__ == "__main__":
    typer.run(main)
