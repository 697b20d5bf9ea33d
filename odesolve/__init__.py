"""Differential equation solvers for JAX. These names are the whole public API."""

from ._adjoints.discrete import AbstractAdjoint, DirectAdjoint, ForwardMode, RecursiveCheckpointAdjoint
from ._api.diffeqsolve import diffeqsolve
from ._api.solution import Solution
from ._control.base import AbstractAdaptiveStepSizeController, AbstractStepSizeController
from ._control.clip import ClipStepSizeController
from ._control.fixed import ConstantStepSize, StepTo
from ._control.pid import PIDController
from ._core.results import RESULTS, is_okay, is_successful
from ._driver.progress import NoProgressMeter
from ._driver.saveat import SaveAt, SubSaveAt
from ._loop.while_loop import while_loop
from ._paths.dense import DenseInterpolation
from ._paths.local import (
    AbstractLocalInterpolation,
    FourthOrderPolynomialInterpolation,
    LocalLinearInterpolation,
    ThirdOrderHermitePolynomialInterpolation,
)
from ._paths.path import AbstractPath
from ._solvers.base import (
    AbstractAdaptiveSolver,
    AbstractItoSolver,
    AbstractSolver,
    AbstractStratonovichSolver,
    AbstractWrappedSolver,
)
from ._solvers.euler import Euler
from ._solvers.explicit import AbstractERK, AbstractRungeKutta
from ._solvers.explicit_methods import (
    DOP853,
    SSPRK33,
    Bosh3,
    Dopri5,
    Dopri8,
    Heun,
    Midpoint,
    Ralston,
    Tsit5,
    Vern7,
    Vern9,
)
from ._solvers.half import HalfSolver
from ._solvers.tableau import ButcherTableau
from ._terms.base import AbstractTerm, MultiTerm, ODETerm

__all__ = [
    "DOP853",
    "RESULTS",
    "SSPRK33",
    "AbstractAdaptiveSolver",
    "AbstractAdaptiveStepSizeController",
    "AbstractAdjoint",
    "AbstractERK",
    "AbstractItoSolver",
    "AbstractLocalInterpolation",
    "AbstractPath",
    "AbstractRungeKutta",
    "AbstractSolver",
    "AbstractStepSizeController",
    "AbstractStratonovichSolver",
    "AbstractTerm",
    "AbstractWrappedSolver",
    "Bosh3",
    "ButcherTableau",
    "ClipStepSizeController",
    "ConstantStepSize",
    "DenseInterpolation",
    "DirectAdjoint",
    "Dopri5",
    "Dopri8",
    "Euler",
    "ForwardMode",
    "FourthOrderPolynomialInterpolation",
    "HalfSolver",
    "Heun",
    "LocalLinearInterpolation",
    "Midpoint",
    "MultiTerm",
    "NoProgressMeter",
    "ODETerm",
    "PIDController",
    "Ralston",
    "RecursiveCheckpointAdjoint",
    "SaveAt",
    "Solution",
    "StepTo",
    "SubSaveAt",
    "ThirdOrderHermitePolynomialInterpolation",
    "Tsit5",
    "Vern7",
    "Vern9",
    "diffeqsolve",
    "is_okay",
    "is_successful",
    "while_loop",
]
