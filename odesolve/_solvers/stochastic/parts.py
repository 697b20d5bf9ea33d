"""Taking an SDE's terms apart, and saying what a solver needs when they do not suit it."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from ..._core.errors import InputError
from ..._core.kinds import is_numeric
from ..._core.types import PyTree, Scalar
from ..._paths.levy import LEVY_AREAS, AbstractBrownianIncrement
from ..._terms.base import AbstractTerm, MultiTerm, brownian_paths
from ..._terms.directed import undirect
from ..._tracing.closure import closure_convert
from ..simple import AbstractSimpleSolver

DRIFT_AND_DIFFUSION = MultiTerm[tuple[AbstractTerm, AbstractTerm]]


class AbstractSplitSolver(AbstractSimpleSolver):
    """It takes `MultiTerm(drift, diffusion)`."""

    term_structure: ClassVar[PyTree] = DRIFT_AND_DIFFUSION

    def _parts(self, terms: PyTree, t0: Scalar, t1: Scalar) -> tuple[AbstractTerm, AbstractTerm, Scalar]:
        """The drift, the diffusion and the drift's control."""
        if not (isinstance(terms, MultiTerm) and len(terms.terms) == 2):
            raise InputError(f"`{type(self).__name__}` needs `terms` to be `MultiTerm(drift, diffusion)`.")
        drift, diffusion = terms.terms
        h = drift.contr(t0, t1)
        if brownian_paths(drift) or not all(jnp.ndim(x) == 0 for x in jax.tree.leaves(h)):
            raise InputError(
                f"`{type(self).__name__}` needs `MultiTerm(drift, diffusion)` in that order, with a drift such as an "
                "`ODETerm`, whose control is time."
            )
        return drift, diffusion, h

    def _levy_area(self, diffusion: AbstractTerm, t0: Scalar, t1: Scalar, least: type) -> Any:
        name = next(kind.__name__ for kind in LEVY_AREAS if issubclass(kind, least))
        needs = f"`{type(self).__name__}` needs a diffusion that one Brownian motion with `levy_area={name}` drives"
        try:
            area = diffusion.contr(t0, t1, use_levy=True)
        except TypeError as error:
            if "use_levy" not in str(error):
                raise
            raise InputError(f"{needs}, but its control does not take `use_levy`.") from error
        if not isinstance(area, least):
            came = f"`{type(area).__name__}`" if isinstance(area, AbstractBrownianIncrement) else "no Lévy area"
            raise InputError(f"{needs}, but its control gives {came}.")
        return area


def reads_state(term: AbstractTerm, t: Scalar, y: PyTree, args: PyTree) -> bool:
    def field(y: PyTree) -> list[Any]:
        return list(filter(is_numeric, jax.tree.leaves(undirect(term)[0].vf(t, y, args))))

    converted, _ = closure_convert(field, y)
    return any(jax.tree.leaves(converted.reads_arguments()))
