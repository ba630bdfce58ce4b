"""HNSW beside exact search: recall of the top 10, and queries/s, as the pool grows.

python -m bench.retrieval --pool agnews/train.jsonl --queries agnews/test.jsonl
python -m bench.retrieval --synthetic 1000000
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import typer

from bench.common import print_table, read_rows
from toolkit import Demonstrations
from toolkit.backends.devices import allowed_cores
from toolkit.backends.engine import Engine
from toolkit.scoring import neighbours
from toolkit.scoring.pool import embed
from toolkit_export.cache import cached_export

QUERIES = 1000


def clustered(count: int, dimensions: int, seed: int) -> np.ndarray:
    """Points near a 16-dimensional subspace. Like sentence vectors, and unlike noise, they have near neighbours."""
    basis, chance = np.random.default_rng(0).standard_normal((16, dimensions), np.float32), np.random.default_rng(seed)
    blocks = [min(50_000, count - start) for start in range(0, count, 50_000)]
    points = (
        chance.standard_normal((n, 16), np.float32) @ basis + chance.standard_normal((n, dimensions), np.float32)
        for n in blocks
    )
    return np.concatenate([neighbours.rounded(block) for block in points])


def main(pool: Path | None = None, queries: Path | None = None, synthetic: int = 0, dimensions: int = 384) -> None:
    if pool and queries:
        engine = Engine.open(cached_export(Demonstrations("").encoder, encoder=True))
        vectors, asked = (
            embed(engine, [(row["text"],) for row in rows]) for rows in (read_rows(pool), read_rows(queries, QUERIES))
        )
        sizes = [size for size in (1000, 2000, 5000, 10_000, 20_000) if size < len(vectors)] + [len(vectors)]
    else:
        vectors, asked, sizes = clustered(synthetic, dimensions, 1), clustered(QUERIES, dimensions, 2), [synthetic]
    table = []
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder:
            started = time.perf_counter()
            neighbours.write_hnsw(vectors[:size], Path(folder) / "index", allowed_cores() if synthetic else 1)
            built = time.perf_counter() - started
            searches = [
                neighbours.Exact(vectors[:size]),
                neighbours.Hnsw(Path(folder) / "index", asked.shape[1], neighbours.EF),
            ]
        found, rates = [], []
        for search in searches:
            search.nearest(asked[:16], 10)
            started = time.perf_counter()
            found.append(search.nearest(asked, 10))
            rates.append(len(asked) / (time.perf_counter() - started))
        recall = np.mean([len(set(a) & set(b)) for a, b in zip(*found, strict=True)]) / 10
        table.append([f"{size:,}", f"{rates[0]:,.0f}", f"{rates[1]:,.0f}", f"{recall:.1%}", f"{built:.1f}"])
    print_table(["vectors", "exact, queries/s", "HNSW, queries/s", "recall of the top 10", "seconds to build"], table)


if __name__ == "__main__":
    typer.run(main)
