"""The manual's code blocks, and the files and tiny models that they are run on."""

import csv
import gzip
import json
import re
import shlex
import shutil
from itertools import cycle
from pathlib import Path
from unittest.mock import patch

import openpyxl

from tests import tiny
from tests.conftest import texts, write_corpus
from toolkit import Labeler, export

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", "examples/README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
LABELS = ["sports", "business"]
TASK = f'model = "FacebookAI/roberta-base"\ntemplate = "{{text}} It is about {{label}}."\nlabels = {LABELS}\n'


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text_of(page), re.DOTALL | re.MULTILINE)


def commands(page):
    """The words of each line in the page's shell blocks, up to any pipe or redirection."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [words for line in lines if (words := shlex.split(re.split(r" [|>] ", line)[0], comments=True))]


def stand_ins(folder):
    """A tiny model of the same kind for each hub model, by a pattern for its name.

    The encoders know each word of the examples as one token. A task with one-token words is then scored as such.
    """
    sources = [*ROOT.glob("examples/*.toml"), *ROOT.glob("examples/*.jsonl")]
    words = {word for path in sources for word in re.findall("[A-Za-z]+", path.read_text(encoding="utf-8"))}
    with patch.object(tiny, "COMMON", sorted({*tiny.COMMON, *words})):
        return {
            "zeroshot|nli": tiny.save(folder / "nli", "bert", tiny.NLI, num_hidden_layers=1),
            "classifier|finetuned": tiny.save(folder / "classifier", "bert", LABELS, num_hidden_layers=1),
            "SmolLM|gpt2": tiny.save(folder / "causal", "llama", max_position_embeddings=1024, num_hidden_layers=1),
            "bert|sentence-transformers/|/e5-": tiny.save(folder / "mlm", "bert", num_hidden_layers=1),
        }


def write_examples(path, labels, seed=1):
    pairs = zip(texts(6 * len(labels), seed, longest=8), cycle(labels))
    write_corpus(path, [{"text": text, "label": label} for text, label in pairs])


def write_files(folder):
    """What the manual takes its reader to have."""
    shutil.copytree(ROOT / "examples", folder / "examples", ignore=shutil.ignore_patterns("*.labeled*"))
    corpus = texts(200, longest=8)
    write_corpus(folder / "corpus.jsonl", corpus)
    (folder / "labels.txt").write_text("\n".join(LABELS))
    write_examples(folder / "few.jsonl", LABELS)
    write_examples(folder / "labelled.jsonl", LABELS, seed=3)
    write_examples(folder / "gold.jsonl", LABELS, seed=2)

    table = [["id", "text"], *enumerate(corpus[:10])]
    (folder / "crawl/2024").mkdir(parents=True)
    with (folder / "crawl/2024/part.csv").open("w", newline="") as file:
        csv.writer(file).writerows(table)
    (folder / "reviews.csv.gz").write_bytes(gzip.compress((folder / "crawl/2024/part.csv").read_bytes()))
    book = openpyxl.Workbook()
    for row in table:
        book.active.append(row)
    book.save(folder / "reviews.xlsx")

    (folder / "task.toml").write_text(TASK)
    Labeler.from_bundle(export(folder / "task.toml", folder / "bundle")).label_file(folder / "corpus.jsonl")


def fill_in(path, gold):
    """Do the reader's part after `toolkit sample`: take a row's known label, or else agree with the prediction."""
    book = openpyxl.load_workbook(path)
    header, *lines = book.active.iter_rows()
    for line in lines:
        cells = {name.value: cell for name, cell in zip(header, line, strict=True)}
        answer = cells.get("label", cells[gold]).value or cells["pred_label"].value
        cells[gold].value = answer if answer in json.loads(cells["pred_scores"].value) else "(none of these)"
    book.save(path)
