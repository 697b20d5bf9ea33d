"""The whole public API. Importing it imports JAX and the rest of the library."""

import equinox as eqx

from . import _stored
from ._adjoints.backsolve import BacksolveAdjoint, adjoint_rms_seminorm
from ._adjoints.base import AbstractAdjoint
from ._adjoints.discrete import DirectAdjoint, ForwardMode, RecursiveCheckpointAdjoint
from ._adjoints.steady import ImplicitAdjoint
from ._api.citation import citation, citation_rules
from ._api.diffeqsolve import diffeqsolve
from ._api.ensemble import ensemble
from ._api.reductions import Histogram
from ._api.solution import Solution
from ._api.steady import steady_state
from ._control.base import AbstractAdaptiveStepSizeController, AbstractStepSizeController
from ._control.clip import ClipStepSizeController, _ClipState
from ._control.fixed import ConstantStepSize, StepTo, _Grid
from ._control.pid import PIDController
from ._core.errors import InputError
from ._core.norms import rms_norm
from ._core.results import RESULTS, is_event, is_okay, is_successful
from ._driver.progress import AbstractProgressMeter, NoProgressMeter, TextProgressMeter, TqdmProgressMeter
from ._driver.saveat import SaveAt, SubSaveAt, save_y
from ._events.event import (
    AbstractDiscreteTerminatingEvent,
    DiscreteTerminatingEvent,
    Event,
    Impulses,
    SteadyStateEvent,
    _SteadyState,
    steady_state_event,
)
from ._linalg.mass import SparseMass
from ._loop.while_loop import while_loop
from ._native.choice import backend
from ._paths.brownian import AbstractBrownianPath, UnsafeBrownianPath, VirtualBrownianTree
from ._paths.dense import ClippedInterpolation, DenseInterpolation
from ._paths.levy import (
    AbstractBrownianIncrement,
    AbstractSpaceTimeLevyArea,
    AbstractSpaceTimeTimeLevyArea,
    BrownianIncrement,
    SpaceTimeLevyArea,
    SpaceTimeTimeLevyArea,
)
from ._paths.local import (
    AbstractLocalInterpolation,
    FourthOrderPolynomialInterpolation,
    LocalLinearInterpolation,
    ThirdOrderHermitePolynomialInterpolation,
)
from ._paths.missing import backward_hermite_coefficients, linear_interpolation, rectilinear_interpolation
from ._paths.path import AbstractPath
from ._paths.splines import AbstractGlobalInterpolation, CubicInterpolation, LinearInterpolation
from ._replace.install import replace_diffrax
from ._scipy.odeint import odeint
from ._scipy.solve_bvp import solve_bvp
from ._scipy.solve_ivp import solve_ivp
from ._scipy.with_jax.bvp_result import BVPResult, TracedPolynomials
from ._scipy.with_jax.dense import TracedSolution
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
from ._solvers.half import HalfSolver, _HalvesOf
from ._solvers.root_finder import FromController, VeryChord, with_stepsize_controller_tols
from ._solvers.runge_kutta import (
    AbstractDIRK,
    AbstractERK,
    AbstractESDIRK,
    AbstractRungeKutta,
    AbstractSDIRK,
    CalculateJacobian,
)
from ._solvers.stiff.base import PolynomialInterpolation
from ._solvers.stiff.bdf import History, _State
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
from ._solvers.stiff.methods import BDF, BySize, Radau5, Rodas4, Rodas4P, Rodas5P, Rosenbrock23
from ._solvers.stiff.switch import AutoSwitch, _EitherOf
from ._solvers.stochastic.langevin import ALIGN, QUICSORT, AbstractFosterLangevinSRK, ShOULD, _Leaf
from ._solvers.stochastic.milstein import EulerHeun, ItoMilstein, StratonovichMilstein
from ._solvers.stochastic.runge_kutta import SEA, SRA1, AbstractSRK, GeneralShARK, ShARK, SlowRK, SPaRK
from ._solvers.stochastic.tableau import AdditiveCoeffs, GeneralCoeffs, StochasticButcherTableau
from ._solvers.symplectic import KahanLi8, SemiImplicitEuler, Verlet, Yoshida4, Yoshida6
from ._solvers.tableau import ButcherTableau, MultiButcherTableau
from ._solvers.two_step import LeapfrogMidpoint, ReversibleHeun
from ._terms.base import AbstractTerm, MultiTerm, ODETerm
from ._terms.control import ControlTerm, FunctionPath, WeaklyDiagonalControlTerm, _AlongPath, _Diagonal
from ._terms.delay import DelayTerm
from ._terms.implicit import ResidualTerm
from ._terms.langevin import UnderdampedLangevinDiffusionTerm, UnderdampedLangevinDriftTerm
from ._terms.nonnegative import Clipping

__all__ = [
    "ALIGN",
    "BDF",
    "DOP853",
    "QUICSORT",
    "RESULTS",
    "SEA",
    "SRA1",
    "SSPRK33",
    "TRBDF2",
    "AbstractAdaptiveSolver",
    "AbstractAdaptiveStepSizeController",
    "AbstractAdjoint",
    "AbstractBrownianIncrement",
    "AbstractBrownianPath",
    "AbstractDIRK",
    "AbstractDiscreteTerminatingEvent",
    "AbstractERK",
    "AbstractESDIRK",
    "AbstractFosterLangevinSRK",
    "AbstractGlobalInterpolation",
    "AbstractImplicitSolver",
    "AbstractItoSolver",
    "AbstractLocalInterpolation",
    "AbstractPath",
    "AbstractProgressMeter",
    "AbstractRungeKutta",
    "AbstractSDIRK",
    "AbstractSRK",
    "AbstractSolver",
    "AbstractSpaceTimeLevyArea",
    "AbstractSpaceTimeTimeLevyArea",
    "AbstractStepSizeController",
    "AbstractStratonovichSolver",
    "AbstractTerm",
    "AbstractWrappedSolver",
    "AdditiveCoeffs",
    "AutoSwitch",
    "BacksolveAdjoint",
    "Bosh3",
    "BrownianIncrement",
    "ButcherTableau",
    "CalculateJacobian",
    "ClipStepSizeController",
    "ConstantStepSize",
    "ControlTerm",
    "CubicInterpolation",
    "DelayTerm",
    "DenseInterpolation",
    "DirectAdjoint",
    "DiscreteTerminatingEvent",
    "Dopri5",
    "Dopri8",
    "Euler",
    "EulerHeun",
    "Event",
    "ForwardMode",
    "FourthOrderPolynomialInterpolation",
    "GeneralCoeffs",
    "GeneralShARK",
    "HalfSolver",
    "Heun",
    "Histogram",
    "ImplicitAdjoint",
    "ImplicitEuler",
    "Impulses",
    "ItoMilstein",
    "KahanLi8",
    "KenCarp3",
    "KenCarp4",
    "KenCarp5",
    "Kvaerno3",
    "Kvaerno4",
    "Kvaerno5",
    "LeapfrogMidpoint",
    "LinearInterpolation",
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
    "ResidualTerm",
    "ReversibleHeun",
    "Rodas4",
    "Rodas4P",
    "Rodas5P",
    "Rosenbrock23",
    "SPaRK",
    "SaveAt",
    "SemiImplicitEuler",
    "ShARK",
    "ShOULD",
    "Sil3",
    "SlowRK",
    "Solution",
    "SpaceTimeLevyArea",
    "SpaceTimeTimeLevyArea",
    "SteadyStateEvent",
    "StepTo",
    "StochasticButcherTableau",
    "StratonovichMilstein",
    "SubSaveAt",
    "TextProgressMeter",
    "ThirdOrderHermitePolynomialInterpolation",
    "TqdmProgressMeter",
    "Tsit5",
    "UnderdampedLangevinDiffusionTerm",
    "UnderdampedLangevinDriftTerm",
    "UnsafeBrownianPath",
    "Verlet",
    "Vern7",
    "Vern9",
    "VeryChord",
    "VirtualBrownianTree",
    "WeaklyDiagonalControlTerm",
    "Yoshida4",
    "Yoshida6",
    "adjoint_rms_seminorm",
    "backend",
    "backward_hermite_coefficients",
    "citation",
    "citation_rules",
    "diffeqsolve",
    "ensemble",
    "is_event",
    "is_okay",
    "is_successful",
    "linear_interpolation",
    "odeint",
    "rectilinear_interpolation",
    "replace_diffrax",
    "solve_bvp",
    "solve_ivp",
    "steady_state",
    "steady_state_event",
    "while_loop",
    "with_stepsize_controller_tols",
]

# The private objects that a pickle can hold. Their names, and the fields of these classes, must stay.
_IN_ARGUMENTS = BySize, FromController, FunctionPath, SparseMass, _AlongPath, _Diagonal, _SteadyState
_DEFAULT_FUNCTIONS = rms_norm, save_y
_IN_SAVED_STATES = History, _ClipState, _Grid, _Leaf, _State
_IN_DENSE_OUTPUT = ClippedInterpolation, Clipping, PolynomialInterpolation, TracedSolution, _EitherOf, _HalvesOf
_IN_RESULTS = BVPResult, TracedPolynomials

_stored.name_public(filter(callable, map(globals().get, __all__)))
_stored.name_private([*_IN_ARGUMENTS, *_DEFAULT_FUNCTIONS, *_IN_SAVED_STATES, *_IN_DENSE_OUTPUT, *_IN_RESULTS])
InputError.__bases__ = ValueError, eqx.EquinoxRuntimeError
