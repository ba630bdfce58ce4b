"""Find the nearest vectors by cosine: exactly, or through an HNSW index where there are enough for it to win.

Vectors are unit length times 2048, rounded. Their products are then whole numbers that fp32 holds exactly, so no
order of summing, and no batch, can change who is nearest.
"""

import importlib.util
import math
from pathlib import Path
from typing import Any

import numpy as np

from toolkit.errors import ToolkitError
from toolkit.tokens import Array

HNSW_FROM = 10_000  # vectors; with fewer, exact search is faster
EF = 128  # the width of an HNSW search
_SCALE = 2048
_SIMILARITIES_AT_ONCE = 4_000_000


def has_hnswlib() -> bool:
    """Return whether the `hnsw` extra is installed."""
    return importlib.util.find_spec("hnswlib") is not None


def rounded(vectors: Array, *, keep_proportions: bool = False) -> Array:
    """Normalise, scale and round vectors: [vectors, dimensions], as int16.

    With `keep_proportions`, all are divided by the greatest length, so that a search finds the highest products.
    """
    lengths = np.sqrt(np.square(vectors, dtype=np.float64).sum(axis=1, keepdims=True))
    divisors = np.maximum(lengths.max() if keep_proportions else lengths, 1e-12)
    return np.rint(vectors / divisors * _SCALE).astype(np.int16)


class Exact:
    """Brute-force search among rounded vectors of shape [vectors, dimensions]."""

    def __init__(self, vectors: Array) -> None:
        self._vectors = vectors.astype(np.float32)

    def nearest(self, queries: Array, count: int) -> Array:
        """Return the indices of each query's nearest vectors, nearest first: [queries, count]."""
        size = len(self._vectors)
        block_count = math.ceil(len(queries) * size / max(_SIMILARITIES_AT_ONCE, 16 * size))
        found = []
        for block in np.array_split(queries, block_count):
            distances = -block.astype(np.float32) @ self._vectors.T
            best = np.argpartition(distances, count - 1, axis=1)[:, :count]
            order = np.lexsort((best, np.take_along_axis(distances, best, axis=1)))  # Ties go to the lower index.
            found.append(np.take_along_axis(best, order, axis=1))
        return np.concatenate(found)


class Hnsw:
    """Approximate search in an index that `write_hnsw` wrote, or in a new one of some rounded vectors."""

    def __init__(self, source: Path | Array, dimensions: int, ef: int) -> None:
        if isinstance(source, Path):
            self._index = _index(dimensions)
            self._index.load_index(str(source))
        else:
            self._index = _built_index(source, threads=1)
        self._index.set_ef(ef)  # Loading forgets it.

    def nearest(self, queries: Array, count: int) -> Array:
        """Return the indices of each query's nearest vectors, nearest first: [queries, count]."""
        return self._index.knn_query(queries.astype(np.float32) / _SCALE, count)[0].astype(np.int64)


def _index(dimensions: int) -> Any:
    import hnswlib

    return hnswlib.Index("ip", dimensions)


def _built_index(vectors: Array, threads: int) -> Any:
    index = _index(vectors.shape[1])
    index.init_index(len(vectors), M=16, ef_construction=100, random_seed=0)
    index.add_items(vectors.astype(np.float32) / _SCALE, num_threads=threads)
    return index


def write_hnsw(vectors: Array, path: Path, threads: int = 1) -> None:
    """Build an HNSW index and save it.

    Args:
        vectors: Rounded vectors: [vectors, dimensions].
        path: The file to write.
        threads: With one thread, the same vectors give the same index.

    Raises:
        ToolkitError: If the file could not be written whole.
    """
    index = _built_index(vectors, threads)
    index.save_index(str(path))
    if not path.exists() or path.stat().st_size != index.index_file_size():  # Saving reports no errors.
        raise ToolkitError(f"The index {path} could not be written whole. Free some disk space.")
