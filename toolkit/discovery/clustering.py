"""Group sentence vectors by Ward's hierarchical clustering, and choose the number of groups by silhouette."""

import numpy as np
from scipy.cluster import hierarchy
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.metrics import pairwise_distances, silhouette_score

from toolkit.scoring.embedding import normalise
from toolkit.tokens import Array

_DIMENSIONS = 100
_ROWS_PER_GROUP = 5  # the fewest on average, where the number of groups is not given
_GROUP_COUNTS = 2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32, 48, 64, 96, 128, 160, 192, 256
_SILHOUETTE_ROWS = 2000
_CLEAR_SILHOUETTE = 0.15  # Below it, no number of groups stands out.
_NEARLY_BEST = 0.95  # of the highest silhouette
_USUAL_GROUPS = 10
_KMEANS_ROUNDS = 10


def reduced(vectors: Array) -> Array:
    """Centre vectors, keep their principal components, and normalise them: [rows, dimensions]."""
    centred = normalise(vectors - vectors.mean(axis=0))
    if min(centred.shape) <= _DIMENSIONS or not centred.any():
        return centred
    return normalise(PCA(_DIMENSIONS, random_state=0).fit_transform(centred))


def cluster(points: Array, count: int | None = None, fewest: int = 1) -> list[Array]:
    """Cut Ward's tree into groups, and refine those by k-means.

    Args:
        points: What `reduced` gave for rows in random order.
        count: How many groups to make, if there are so many different points. By default, the fewest whose
            silhouette is nearly the highest.
        fewest: A lower limit on that default, which holds as far as there are rows enough.

    Returns:
        The indices of each group's rows, in ascending order.
    """
    if len(points) < 2:
        return [np.arange(len(points))]
    tree = hierarchy.linkage(points, "ward")
    most = max(len(points) // _ROWS_PER_GROUP, 2)
    count = count or min(max(_clearest_count(points, tree, most), fewest), most)
    groups = _members(hierarchy.fcluster(tree, count, "maxclust"))
    centres = np.array([points[members].mean(axis=0) for members in groups])
    return _members(KMeans(len(groups), init=centres, n_init=1, max_iter=_KMEANS_ROUNDS).fit_predict(points))


def _members(assignments: Array) -> list[Array]:
    return [np.flatnonzero(assignments == number) for number in np.unique(assignments)]


def _clearest_count(points: Array, tree: Array, most: int) -> int:
    distances = pairwise_distances(points[:_SILHOUETTE_ROWS], metric="cosine")
    silhouettes = {_USUAL_GROUPS: _CLEAR_SILHOUETTE}
    for count in (count for count in _GROUP_COUNTS if count <= most):
        assignments = hierarchy.fcluster(tree, count, "maxclust")[:_SILHOUETTE_ROWS]
        if 1 < len(set(assignments)) < len(assignments):
            silhouette = silhouette_score(distances, assignments, metric="precomputed")
            silhouettes[count] = max(silhouette, silhouettes.get(count, -1))
    enough = _NEARLY_BEST * max(silhouettes.values())
    return min(count for count, silhouette in silhouettes.items() if silhouette >= enough)
