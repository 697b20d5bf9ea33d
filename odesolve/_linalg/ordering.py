"""Orders of a sparse matrix's rows and columns, for large pivots and little fill. They are found once, in NumPy."""

from typing import Any, NamedTuple

import numpy as np

from .pattern import Pattern, sparse


class Pivots(NamedTuple):
    rows: np.ndarray  # For each column.
    # Flags the columns whose pivots are zero until their neighbours are eliminated, as those of multipliers are.
    is_late: np.ndarray | None = None


def delayed(order: np.ndarray, graph: Any, is_late: np.ndarray) -> np.ndarray:
    """`order`, with each late unknown after all its neighbours that are not."""
    places = np.argsort(order)
    last = np.maximum.reduceat(np.where(is_late, -1, places)[graph.indices], graph.indptr[:-1])
    return np.lexsort((places, np.where(is_late, np.maximum(places, last + 0.5), places)))


def matched_rows(pattern: Pattern, sizes: np.ndarray) -> np.ndarray:
    """For each column a row, so that the product of their entries' positive `sizes` is the largest.

    Duff and Koster, SIAM J. Matrix Anal. Appl. 22 (2001). Whole numbers keep rounding from stalling the search.
    """
    costs = np.rint(16 * np.log2(sizes.max() / sizes)) + 1 + (pattern.rows != pattern.columns)
    graph = sparse().csr_array((costs, (pattern.rows, pattern.columns)), pattern.matrix.shape)
    return np.argsort(sparse().csgraph.min_weight_full_bipartite_matching(graph)[1])


def elimination_tree(graph: Any) -> list[int]:
    """The parent of each unknown of a symmetric pattern, or their number: Liu, SIAM J. Matrix Anal. Appl. 11 (1990)."""
    lower, size = sparse().tril(graph, -1, "csr"), graph.shape[0]
    parents, ancestors = [size] * size, [size] * size
    for i, j in zip(np.repeat(np.arange(size), np.diff(lower.indptr)).tolist(), lower.indices.tolist(), strict=True):
        while j < i:
            above, ancestors[j] = ancestors[j], i
            if above == size:
                parents[j] = i
            j = above
    return parents


def _by_least_degree(graph: Any) -> np.ndarray:
    """SuperLU's multiple minimum degree. SciPy gives it only with factors, so those drop all that they can."""
    dominant = sparse().csc_array(sparse().diags(np.diff(graph.indptr) * 1e3) - graph.astype(float))
    options = {"drop_tol": 1, "fill_factor": 1, "diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
    return np.argsort(sparse().linalg.spilu(dominant, permc_spec="MMD_AT_PLUS_A", **options).perm_c)


def minimum_degree(graph: Any) -> np.ndarray:
    """Unknowns that fill in alike come together: each subtree, and in a separator those with the same neighbours."""
    order, size = _by_least_degree(graph), graph.shape[0]
    parents = np.array(elimination_tree(graph[order][:, order]))
    tree = sparse().csr_array((np.ones(size), (parents, np.arange(size))), (size + 1, size + 1))
    postorder = sparse().csgraph.depth_first_order(tree, size, return_predecessors=False)[:0:-1]
    separators = np.cumsum(np.bincount(parents, minlength=size)[postorder] != 1)
    ordered = graph[order[postorder]][:, order[postorder]]
    first_neighbours = np.minimum.reduceat(ordered.indices, ordered.indptr[:-1])
    return order[postorder][np.lexsort((first_neighbours, separators))]


def narrow_band(graph: Any) -> np.ndarray:
    return sparse().csgraph.reverse_cuthill_mckee(graph, symmetric_mode=True)


def candidate_orders(graph: Any) -> list[np.ndarray]:
    """Of a symmetric pattern with its diagonal. Hubs come last, as they would spoil either search."""
    degrees = np.diff(graph.indptr)
    is_hub = degrees > max(10 * np.median(degrees), 64)
    others = np.flatnonzero(~is_hub)
    rest = graph[others][:, others]
    return [np.r_[others[order(rest)], np.flatnonzero(is_hub)] for order in (narrow_band, minimum_degree)]
