"""Write 0.3.0.tar.xz. Run this with release 0.3.0 on the import path, as README.md shows."""

import csv
import json
import os
import shutil
import sys
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import openpyxl
from toolkit.students import cascade, costs

import toolkit
from tests import lessons, tiny
from tests.conftest import texts, write_corpus
from toolkit.backends import devices
from toolkit.corpus import sink
from toolkit_export import cache
from toolkit_export.build import build_export

CLOZE = """model = "checkpoints/roberta"
template = "{text} It was {label}."
labels = { negative = "terrible", positive = "great" }
"""
TASKS = {
    "cloze": CLOZE,
    "entailment": 'model = "checkpoints/nli"\nlabels = ["sports", "business", "politics"]\n',
    "classifier": 'model = "checkpoints/classifier"\n',
    "causal": CLOZE.replace("roberta", "llama"),
    "fill": 'model = "checkpoints/roberta"\ntemplate = "{text} It was {label}."\n',
    "demonstrations": CLOZE + '[demonstrations]\nexamples = "examples.jsonl"\nencoder = "checkpoints/bert"\nsets = 2\n',
}
# For each unfinished run: the input, the output, the labeler's options, and the options of `label_file`.
RUNS = {
    "jsonl": ("in.jsonl", "out.jsonl", {}, {}),
    "gzip": ("in.jsonl", "out.jsonl.gz", {}, {}),
    "csv": ("in.csv", "out.csv", {}, {}),
    "folder": ("in", "out", {}, {}),
    "limit": ("in.jsonl", "out.jsonl", {}, {"limit": 200}),
    "agreement": ("in.jsonl", "out.jsonl", {"agreement": 0.9, "student": "linear"}, {}),
    "task": ("in.jsonl", "out.jsonl", {}, {}),
}


def write_bundles():
    tiny.save("checkpoints/roberta", "roberta")
    tiny.save("checkpoints/bert", "bert")
    tiny.save("checkpoints/nli", "deberta-v3", tiny.NLI)
    tiny.save("checkpoints/classifier", "distilbert", ("no", "yes"))
    tiny.save("checkpoints/llama", "llama")
    write_corpus(Path("examples.jsonl"), lessons.examples(16))
    for name, task in TASKS.items():
        Path(f"{name}.toml").write_text(task)
        toolkit.export(f"{name}.toml", f"bundles/{name}")
    toolkit.train_bundle("cloze.toml", "examples.jsonl", "bundles/trained", **lessons.QUICK)
    toolkit.Labeler.from_bundle("bundles/cloze").distill(texts(300, longest=8), "bundles/distilled", rows=300)

    rows = write_corpus(Path("rows.jsonl"), texts(12, seed=3, longest=12))
    Path("answers").mkdir()
    for bundle in sorted(Path("bundles").iterdir()):
        answers = f"answers/{bundle.name}.jsonl"
        if bundle.name == "fill":
            toolkit.Filler.from_bundle(bundle).fill_file(rows, answers)
        else:
            toolkit.Labeler.from_bundle(bundle).label_file(rows, answers)


def write_input(name, path):
    if name == "agreement":
        write_corpus(path, [f"{row['text']} {at}" for at, row in enumerate(lessons.examples(3000, seed=5))])
        return
    rows = texts(2500 if name == "jsonl" else 300, seed=4, longest=8)
    rows[3] = rows[-3] = ""  # An error row stands on each side of the stop.
    if name == "csv":
        rows[5] = 'Two lines,\nand "quotes"'
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([("id", "text"), *enumerate(rows)])
    elif name == "folder":
        path.mkdir()
        for number in range(3):
            write_corpus(path / f"{number}.jsonl", rows[100 * number : 100 * (number + 1)])
    else:
        write_corpus(path, rows)


def stopping_after(rows):
    """Interrupt a run at its first checkpoint that counts so many rows."""
    write = sink._FileSink.write

    def interrupted(self, lines, state):
        write(self, lines, state)
        if state.tally.rows >= rows:
            raise KeyboardInterrupt

    return patch.object(sink._FileSink, "write", interrupted)


def write_run(name):
    corpus, output, options, file_options = RUNS[name]
    folder = Path("runs", name)
    (folder / "expected").mkdir(parents=True)
    write_input(name, folder / corpus)
    if name == "task":
        source = {"task": "cloze.toml"}
        labeler = toolkit.Labeler.from_task(source["task"], threads=1)
    else:
        source = {"bundle": "bundles/trained" if name == "agreement" else "bundles/cloze"}
        labeler = toolkit.Labeler.from_bundle(source["bundle"], threads=1, **options)
    whole = labeler.label_file(folder / corpus, folder / "expected" / output, **file_options)
    with stopping_after(0.4 * whole.tally.rows), suppress(KeyboardInterrupt):
        labeler.label_file(folder / corpus, folder / output, **file_options)
    done = json.loads((folder / f"{output}.checkpoint").read_text())["state"]["tally"]["rows"]
    assert 0 < done < whole.tally.rows
    record = {"input": corpus, "output": output, "options": options, "file_options": file_options}
    record |= source | {"done": done, "rows": whole.tally.rows}
    (folder / "run.json").write_text(json.dumps(record))
    print(name, done, whole.tally)


def write_check_files():
    for name in ("check.jsonl", "check.xlsx"):
        toolkit.sample("runs/jsonl/expected/out.jsonl", 40, name)
    rows = [json.loads(line) for line in Path("check.jsonl").read_text().splitlines()]
    gold = [row["pred_label"] if at % 4 else "negative" for at, row in enumerate(rows)]
    write_corpus(Path("check.jsonl"), [row | {"label": label} for row, label in zip(rows, gold, strict=True)])
    workbook = openpyxl.load_workbook("check.xlsx")
    column = [cell.value for cell in workbook.active[1]].index("label") + 1
    for line, label in enumerate(gold, 2):
        workbook.active.cell(line, column, label)
    workbook.save("check.xlsx")
    accuracy = toolkit.evaluate("check.jsonl").accuracy
    Path("answers/check.json").write_text(json.dumps({"accuracy": accuracy}))


def anonymous(member):
    if member.name.endswith(".lock"):
        return None
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main(archive):
    os.environ["TOOLKIT_CACHE"] = "cache"
    cache.run_exporter = lambda _, *arguments: build_export(*arguments)
    write_bundles()
    # Small groups of rows let a short run stop part way. A student pays only beside a model of a real size.
    sink._CHECKPOINT_SECONDS = 0
    devices.Cpu.window_tokens = 500
    cascade._WIDEST_WINDOW = 2
    costs._weights = lambda _: 1e9
    for name in RUNS:
        write_run(name)
    write_check_files()

    # The run from a task file needs only its own checkpoint and cached export.
    task_export = cache.cached_export("checkpoints/roberta").folder
    for folder in [*Path("cache").glob("*/*"), *Path("checkpoints").iterdir()]:
        if folder.is_dir() and folder not in (task_export, Path("checkpoints/roberta")):
            shutil.rmtree(folder)
    with tarfile.open(archive, "w:xz", preset=9) as file:
        for path in sorted(Path().iterdir()):
            file.add(path, filter=anonymous)


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main(target)
