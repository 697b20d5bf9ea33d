"""Differential equation solvers for JAX. These names are the whole public API."""

from ._adjoints.backsolve import BacksolveAdjoint, adjoint_rms_seminorm
from ._adjoints.discrete import AbstractAdjoint, DirectAdjoint, ForwardMode, RecursiveCheckpointAdjoint
from ._adjoints.steady import ImplicitAdjoint
from ._api.diffeqsolve import diffeqsolve
from ._api.ensemble import ensemble
from ._api.reductions import Histogram
from ._api.solution import Solution
from ._control.base import AbstractAdaptiveStepSizeController, AbstractStepSizeController
from ._control.clip import ClipStepSizeController
from ._control.fixed import ConstantStepSize, StepTo
from ._control.pid import PIDController
from ._core.results import RESULTS, is_event, is_okay, is_successful
from ._driver.events import (
    AbstractDiscreteTerminatingEvent,
    DiscreteTerminatingEvent,
    Event,
    Impulses,
    SteadyStateEvent,
    steady_state_event,
)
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
    AbstractImplicitSolver,
    AbstractItoSolver,
    AbstractSolver,
    AbstractStratonovichSolver,
    AbstractWrappedSolver,
)
from ._solvers.euler import Euler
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
from ._solvers.root_finder import VeryChord, with_stepsize_controller_tols
from ._solvers.runge_kutta import (
    AbstractDIRK,
    AbstractERK,
    AbstractESDIRK,
    AbstractRungeKutta,
    AbstractSDIRK,
    CalculateJacobian,
)
from ._solvers.stiff.diagonal_methods import (
    TRBDF2,
    ImplicitEuler,
    KenCarp3,
    KenCarp4,
    KenCarp5,
    Kvaerno3,
    Kvaerno4,
    Kvaerno5,
    Sil3,
)
from ._solvers.stiff.methods import BDF, Radau5, Rodas4, Rodas4P, Rodas5P, Rosenbrock23
from ._solvers.stiff.switch import AutoSwitch
from ._solvers.tableau import ButcherTableau, MultiButcherTableau
from ._terms.base import AbstractTerm, MultiTerm, ODETerm

__all__ = [
    "BDF",
    "DOP853",
    "RESULTS",
    "SSPRK33",
    "TRBDF2",
    "AbstractAdaptiveSolver",
    "AbstractAdaptiveStepSizeController",
    "AbstractAdjoint",
    "AbstractDIRK",
    "AbstractDiscreteTerminatingEvent",
    "AbstractERK",
    "AbstractESDIRK",
    "AbstractImplicitSolver",
    "AbstractItoSolver",
    "AbstractLocalInterpolation",
    "AbstractPath",
    "AbstractRungeKutta",
    "AbstractSDIRK",
    "AbstractSolver",
    "AbstractStepSizeController",
    "AbstractStratonovichSolver",
    "AbstractTerm",
    "AbstractWrappedSolver",
    "AutoSwitch",
    "BacksolveAdjoint",
    "Bosh3",
    "ButcherTableau",
    "CalculateJacobian",
    "ClipStepSizeController",
    "ConstantStepSize",
    "DenseInterpolation",
    "DirectAdjoint",
    "DiscreteTerminatingEvent",
    "Dopri5",
    "Dopri8",
    "Euler",
    "Event",
    "ForwardMode",
    "FourthOrderPolynomialInterpolation",
    "HalfSolver",
    "Heun",
    "Histogram",
    "ImplicitAdjoint",
    "ImplicitEuler",
    "Impulses",
    "KenCarp3",
    "KenCarp4",
    "KenCarp5",
    "Kvaerno3",
    "Kvaerno4",
    "Kvaerno5",
    "LocalLinearInterpolation",
    "Midpoint",
    "MultiButcherTableau",
    "MultiTerm",
    "NoProgressMeter",
    "ODETerm",
    "PIDController",
    "Radau5",
    "Ralston",
    "RecursiveCheckpointAdjoint",
    "Rodas4",
    "Rodas4P",
    "Rodas5P",
    "Rosenbrock23",
    "SaveAt",
    "Sil3",
    "Solution",
    "SteadyStateEvent",
    "StepTo",
    "SubSaveAt",
    "ThirdOrderHermitePolynomialInterpolation",
    "Tsit5",
    "Vern7",
    "Vern9",
    "VeryChord",
    "adjoint_rms_seminorm",
    "diffeqsolve",
    "ensemble",
    "is_event",
    "is_okay",
    "is_successful",
    "steady_state_event",
    "while_loop",
    "with_stepsize_controller_tols",
]
