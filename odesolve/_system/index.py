"""The index of a DAE, from its pattern alone: Pantelides, SIAM J. Sci. Stat. Comput. 9 (1988).

The DAE is semi-explicit: each *differential* unknown has a formula for its rate, and the constraints are to determine
the other, *algebraic* ones. Some constraints may have fewer algebraic unknowns among them than they are many. Those
are differentiated, which brings in the unknowns of the rates, until each constraint has an unknown of its own.
"""

from typing import Any, NamedTuple

import numpy as np

from .._linalg.pattern import sparse

# Each one more than doubles the code of a constraint.
MOST_DIFFERENTIATIONS = 6


class Reduction(NamedTuple):
    """An algebraic unknown in a constraint that is differentiated is *promoted*: its rate is a new unknown."""

    promoted: np.ndarray  # In the order of those rates, which follow the given unknowns.
    rates: Any  # Which unknowns the rate of each one reads.
    is_differential: np.ndarray
    counts: np.ndarray  # How often each constraint is differentiated.
    levels: list[Any]  # Which unknowns each constraint reads after 0, 1, … differentiations, or after its last.
    determined: np.ndarray  # The algebraic unknown of each constraint, or -1 where they are too few even so.

    @property
    def freedom(self) -> int:
        """How many initial values can be chosen."""
        return int(self.is_differential.sum() - self.counts.sum())

    def distances(self) -> np.ndarray:
        """How often each unknown must be differentiated until an algebraic one appears, or -1 if none ever does."""
        distances = np.where(self.is_differential, -1, 0)
        for distance in range(1, self.counts.max(initial=0) + 1):
            distances[(self.rates @ (distances == distance - 1) > 0) & (distances < 0)] = distance
        return distances


def _matching(incidence: Any) -> np.ndarray:
    """A column for as many rows as can have their own, and -1 for the others."""
    if 0 in incidence.shape:
        return np.full(incidence.shape[0], -1)
    return sparse().csgraph.maximum_bipartite_matching(sparse().csr_array(incidence), "column")


def overdetermined(incidence: Any) -> np.ndarray:
    """Flags on the rows that outnumber their columns: Dulmage and Mendelsohn, Canad. J. Math. 10 (1958)."""
    columns, count = _matching(incidence), incidence.shape[0]
    if (columns >= 0).all():
        return np.zeros(count, bool)
    # A row leads to the owners of its columns, and one more node leads to the rows that have none.
    owners, entries, left = np.full(incidence.shape[1], -1), incidence.tocoo(), np.flatnonzero(columns < 0)
    owners[columns[columns >= 0]] = np.flatnonzero(columns >= 0)
    is_owned = owners[entries.col] >= 0
    links = np.r_[entries.row[is_owned], np.full(len(left), count)], np.r_[owners[entries.col[is_owned]], left]
    graph = sparse().csr_array((np.ones(len(links[0])), links), (count + 1, count + 1))
    return np.isin(np.arange(count), sparse().csgraph.breadth_first_order(graph, count, return_predecessors=False))


def _cheapest(costs: Any) -> np.ndarray:
    """A column for each row."""
    return sparse().csgraph.min_weight_full_bipartite_matching(costs)[1] if costs.shape[0] else np.zeros(0, int)


def _paired(incidence: Any, is_differentiated: np.ndarray) -> np.ndarray:
    """A column for each row, such that a constraint is paired with its own force even if it does not read that.

    The rows that are not differentiated take the unknowns that the others read, as the laws of motion take the
    accelerations. Each of the others then takes the unknown that reaches it by the most ways.
    """
    if not is_differentiated.any():
        return _matching(incidence)
    plain, others = (incidence[np.flatnonzero(x)].astype(float) for x in (~is_differentiated, is_differentiated))
    taken = _cheapest(sparse().csr_array(plain @ sparse().diags_array(2.0 - (others.sum(0) > 0))))
    left = np.setdiff1d(np.arange(incidence.shape[1]), taken)
    ways = (others[:, left] + others[:, taken] @ plain[:, taken].T @ plain[:, left]).tocoo()
    # Of equals, the one in the same order is likelier.
    ways.data = np.rint(64 * np.log2(ways.data.max(initial=1) / ways.data)) + 1 + (ways.row != ways.col)
    has_matching = (_matching(ways) >= 0).all()
    columns = np.empty(len(is_differentiated), int)
    columns[~is_differentiated] = taken
    columns[is_differentiated] = left[_cheapest(ways.tocsr())] if has_matching else left
    return columns


def _widened(matrix: Any, rows: int, columns: int) -> Any:
    (matrix := matrix.copy()).resize((rows, columns))
    return matrix


def _with_promoted(reduction: Reduction, unknowns: np.ndarray) -> Reduction:
    old, new = len(reduction.is_differential), np.arange(len(unknowns))
    size, is_differential = old + len(new), np.r_[reduction.is_differential, np.zeros(len(new), bool)]
    is_differential[unknowns] = True
    own = sparse().csr_array((np.ones(len(new), bool), (unknowns, old + new)), (size, size))
    return reduction._replace(
        promoted=np.r_[reduction.promoted, unknowns],
        rates=_widened(reduction.rates, size, size) + own,
        is_differential=is_differential,
        levels=[_widened(x, x.shape[0], size) for x in reduction.levels],
    )


def _differentiated(reduction: Reduction, counts: np.ndarray) -> Reduction:
    levels = reduction.levels[:1]
    for level in range(1, counts.max() + 1):
        chosen = sparse().csr_array(levels[-1].multiply((counts >= level)[:, None]) != 0)
        levels.append(levels[-1] + chosen @ reduction.rates)
    return reduction._replace(counts=counts, levels=levels)


def reduced(rates: Any, is_differential: np.ndarray, constraints: Any) -> Reduction:
    """The two boolean sparse matrices have a column for each unknown."""
    none = np.zeros(0, int)
    reduction = Reduction(none, rates, is_differential, np.zeros(constraints.shape[0], int), [constraints], none)
    while True:
        algebraic = np.flatnonzero(~reduction.is_differential)
        incidence = reduction.levels[-1][:, algebraic]
        chosen = overdetermined(incidence)
        if not chosen.any():
            return reduction._replace(determined=algebraic[_paired(incidence, reduction.counts > 0)])
        if reduction.counts[chosen].max() == MOST_DIFFERENTIATIONS:
            return reduction._replace(determined=np.where(chosen, -1, 0))
        reduction = _with_promoted(reduction, algebraic[np.unique(incidence[np.flatnonzero(chosen)].indices)])
        reduction = _differentiated(reduction, reduction.counts + chosen)
