"""What libraries import from Diffrax's private modules, by the module's path within `diffrax`."""

from typing import Any

from .._core.types import PyTree, Scalar
from .._driver.saveat import save_y
from .._paths.local import fraction
from .._solvers.base import SolverState
from .._solvers.root_finder import BY_FIELD, ChordState, WithoutAux
from .._terms.base import Control, Field, brownian_paths
from .._terms.directed import DirectedTerm


def is_sde(terms: PyTree) -> bool:
    return bool(brownian_paths(terms))


PRIVATE: dict[str, dict[str, Any]] = {
    "_custom_types": {
        **dict.fromkeys(["BoolScalarLike", "FloatScalarLike", "IntScalarLike", "RealScalarLike"], Scalar),
        **dict.fromkeys(["Args", "BM", "Control", "VF", "Y"], PyTree),
        **dict.fromkeys(["DenseInfo", "DenseInfos"], dict[str, PyTree]),
    },
    "_heuristics": {"is_sde": is_sde},
    "_misc": {"linear_rescale": fraction},
    "_root_finder._verychord": {"_NoAux": WithoutAux, "_VeryChordState": ChordState},
    "_root_finder._with_tols": {"use_stepsize_tol": BY_FIELD},
    "_saveat": {"save_y": save_y},
    "_solver.base": {"_SolverState": SolverState},
    "_term": {"WrapTerm": DirectedTerm, "_Control": Control, "_VF": Field},
}
"""Names that odesolve does not export, and their counterparts."""

PUBLIC = {
    "_adjoint": "AbstractAdjoint BacksolveAdjoint DirectAdjoint ForwardMode ImplicitAdjoint RecursiveCheckpointAdjoint",
    "_autocitation": "citation citation_rules",
    "_brownian.base": "AbstractBrownianPath",
    "_brownian.path": "UnsafeBrownianPath",
    "_brownian.tree": "VirtualBrownianTree",
    "_custom_types": "AbstractBrownianIncrement AbstractSpaceTimeLevyArea AbstractSpaceTimeTimeLevyArea "
    "BrownianIncrement SpaceTimeLevyArea SpaceTimeTimeLevyArea",
    "_event": "AbstractDiscreteTerminatingEvent DiscreteTerminatingEvent Event SteadyStateEvent steady_state_event",
    "_global_interpolation": "AbstractGlobalInterpolation CubicInterpolation DenseInterpolation LinearInterpolation "
    "backward_hermite_coefficients linear_interpolation rectilinear_interpolation",
    "_integrate": "diffeqsolve",
    "_local_interpolation": "AbstractLocalInterpolation FourthOrderPolynomialInterpolation LocalLinearInterpolation "
    "ThirdOrderHermitePolynomialInterpolation",
    "_misc": "adjoint_rms_seminorm",
    "_path": "AbstractPath",
    "_progress_meter": "AbstractProgressMeter NoProgressMeter TextProgressMeter TqdmProgressMeter",
    "_root_finder._verychord": "VeryChord",
    "_root_finder._with_tols": "with_stepsize_controller_tols",
    "_saveat": "SaveAt SubSaveAt",
    "_solution": "RESULTS Solution is_event is_okay is_successful",
    "_solver.align": "ALIGN",
    "_solver.base": "AbstractAdaptiveSolver AbstractImplicitSolver AbstractItoSolver AbstractSolver "
    "AbstractStratonovichSolver AbstractWrappedSolver HalfSolver",
    "_solver.bosh3": "Bosh3",
    "_solver.dopri5": "Dopri5",
    "_solver.dopri8": "Dopri8",
    "_solver.euler": "Euler",
    "_solver.euler_heun": "EulerHeun",
    "_solver.foster_langevin_srk": "AbstractFosterLangevinSRK",
    "_solver.heun": "Heun",
    "_solver.implicit_euler": "ImplicitEuler",
    "_solver.kencarp3": "KenCarp3",
    "_solver.kencarp4": "KenCarp4",
    "_solver.kencarp5": "KenCarp5",
    "_solver.kvaerno3": "Kvaerno3",
    "_solver.kvaerno4": "Kvaerno4",
    "_solver.kvaerno5": "Kvaerno5",
    "_solver.leapfrog_midpoint": "LeapfrogMidpoint",
    "_solver.midpoint": "Midpoint",
    "_solver.milstein": "ItoMilstein StratonovichMilstein",
    "_solver.quicsort": "QUICSORT",
    "_solver.ralston": "Ralston",
    "_solver.reversible_heun": "ReversibleHeun",
    "_solver.runge_kutta": "AbstractDIRK AbstractERK AbstractESDIRK AbstractRungeKutta AbstractSDIRK ButcherTableau "
    "CalculateJacobian MultiButcherTableau",
    "_solver.sea": "SEA",
    "_solver.semi_implicit_euler": "SemiImplicitEuler",
    "_solver.shark": "ShARK",
    "_solver.shark_general": "GeneralShARK",
    "_solver.should": "ShOULD",
    "_solver.sil3": "Sil3",
    "_solver.slowrk": "SlowRK",
    "_solver.spark": "SPaRK",
    "_solver.sra1": "SRA1",
    "_solver.srk": "AbstractSRK AdditiveCoeffs GeneralCoeffs StochasticButcherTableau",
    "_solver.tsit5": "Tsit5",
    "_step_size_controller.base": "AbstractAdaptiveStepSizeController AbstractStepSizeController",
    "_step_size_controller.clip": "ClipStepSizeController",
    "_step_size_controller.constant": "ConstantStepSize StepTo",
    "_step_size_controller.pid": "PIDController",
    "_term": "AbstractTerm ControlTerm MultiTerm ODETerm UnderdampedLangevinDiffusionTerm "
    "UnderdampedLangevinDriftTerm WeaklyDiagonalControlTerm",
}
"""Names that odesolve exports, under the module in which Diffrax defines each."""
