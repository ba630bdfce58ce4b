"""The adaptive method with thousands of labels: CPU time and memory, with and without HNSW.

python -m bench many-labels 5000 10000 [--rows 260]

The models are tiny and random, so nearly all the time is the host's. The vectors have the default's 768 dimensions.
"""

import random
import resource
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import islice, product
from pathlib import Path

import numpy as np
from msgspec import structs

from bench.shared.data import write_rows
from bench.shared.measuring import cpu_timed_call
from bench.shared.report import print_table
from tests import tiny
from toolkit import Labeler
from toolkit.scoring.embedding import normalise

WORDS = tiny.WORDS.split()
DIMENSIONS = 768
SHARD_ROWS = 26  # on two cores, with 10,000 labels


def line(label_count: int, corpus: Path, rows: int, **models: Path) -> list[object]:
    names = list(map(" ".join, islice(product(WORDS, repeat=4), label_count)))
    labeler = Labeler.from_labels(names, threads=1, **models)
    fitting, plan = cpu_timed_call(labeler.fit, [])  # This embeds the labels, which are then kept.
    labelling = cpu_timed_call(labeler.label_file, corpus, overwrite=True).seconds

    shard = normalise(np.random.default_rng(0).normal(size=(SHARD_ROWS, DIMENSIONS)))
    searches = []
    for uses_hnsw in (False, True):
        search = partial(structs.replace(plan.head, uses_hnsw=uses_hnsw).logits, shard)
        search()
        searches.append(min(cpu_timed_call(search).seconds for _ in range(5)) / SHARD_ROWS)
    milliseconds = (f"{1000 * seconds:.2f}" for seconds in (*searches, labelling / rows))
    return [label_count, f"{fitting:.1f}", *milliseconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024]


def main(label_counts: list[int], rows: int = 260) -> None:
    def lines() -> Iterator[list[object]]:
        chance = random.Random(0)
        with tempfile.TemporaryDirectory() as folder:
            model = tiny.save(Path(folder, "nli"), "bert", tiny.NLI)
            encoder = tiny.save(Path(folder, "encoder"), "bert", hidden_size=DIMENSIONS, num_hidden_layers=1)
            texts = ({"text": " ".join(chance.choices(WORDS, k=8))} for _ in range(rows))
            corpus = write_rows(Path(folder, "corpus.jsonl"), texts)
            for label_count in label_counts:
                yield line(label_count, corpus, rows, model=model, encoder=encoder)

    header = ["Labels", "Seconds for the labels", "Exact search, ms a row", "HNSW", "Whole run, ms a row", "Peak MB"]
    print_table(header, lines())
