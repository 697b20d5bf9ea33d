"""References for the methods that a solve uses."""

import inspect
import re
import unicodedata
from collections.abc import Callable
from importlib import resources
from typing import Any

from .._adjoints.backsolve import BacksolveAdjoint, adjoint_rms_seminorm
from .._control.clip import ClipStepSizeController
from .._control.pid import PIDController
from .._core.types import PyTree
from .._paths.brownian import VirtualBrownianTree
from .._solvers.base import AbstractWrappedSolver
from .._solvers.tableau import read_method
from .._terms.base import brownian_paths
from .diffeqsolve import diffeqsolve

Source = dict[str, Any]


def _source(authors: str, year: int, title: str, venue: str) -> Source:
    return {"authors": authors, "year": year, "title": title, "venue": venue}


_HAIRER = _source(
    "E. Hairer, S. P. Nørsett, G. Wanner",
    1993,
    "Solving Ordinary Differential Equations I: Nonstiff Problems",
    "Springer",
)
_KLOEDEN = _source(
    "P. E. Kloeden, E. Platen", 1992, "Numerical Solution of Stochastic Differential Equations", "Springer"
)
_SHIFTED_ODE = _source(
    "J. Foster, T. Lyons, H. Oberhauser",
    2021,
    "The shifted ODE method for underdamped Langevin MCMC",
    "arXiv:2101.03446",
)
# The solvers whose sources are not in a file of coefficients.
_SOLVERS = {
    **dict.fromkeys(("HalfSolver", "ImplicitEuler", "LeapfrogMidpoint", "SemiImplicitEuler"), _HAIRER),
    **dict.fromkeys(("EulerHeun", "ItoMilstein", "StratonovichMilstein"), _KLOEDEN),
    **dict.fromkeys(("ALIGN", "ShOULD"), _SHIFTED_ODE),
    "QUICSORT": _source(
        "M. Scott, D. O'Kane, A. Jelinčič, J. Foster",
        2025,
        "Underdamped Langevin MCMC with third order convergence",
        "arXiv",
    ),
    "ReversibleHeun": _source(
        "P. Kidger, J. Foster, X. Li, T. Lyons", 2021, "Efficient and Accurate Gradients for Neural SDEs", "NeurIPS"
    ),
}


def _entries(use: str, *sources: Source) -> str:
    def entry(source: Source) -> str:
        authors = source["authors"].split(", ")
        words = authors[0].split()[-1], str(source["year"]), max(source["title"].split(), key=len)
        key = re.sub("[^a-z0-9]", "", unicodedata.normalize("NFKD", "".join(words)).lower())
        fields = {"author": " and ".join(authors), "title": f"{{{source['title']}}}", "howpublished": source["venue"]}
        lines = [f"  {name} = {{{value}}}," for name, value in (fields | {"year": source["year"]}).items()]
        return "\n".join([f"@misc{{{key},", *lines, "}"])

    return "\n".join([f"% {use}", *map(entry, sources)])


def _software() -> str:
    return _entries(
        "odesolve runs on JAX and Equinox, and has the interface of Diffrax.",
        _source("J. Bradbury, others", 2018, "JAX: composable transformations of Python+NumPy programs", "Software"),
        _source(
            "P. Kidger, C. Garcia",
            2021,
            "Equinox: neural networks in JAX via callable PyTrees and filtered transformations",
            "Differentiable Programming workshop at NeurIPS",
        ),
        _source("P. Kidger", 2021, "On Neural Differential Equations", "PhD thesis, University of Oxford"),
    )


def _solver(solver: Any) -> str | None:
    texts = []
    for name in (kind.__name__ for kind in type(solver).__mro__ if kind.__module__.split(".")[0] == "odesolve"):
        file = "ndf" if name == "BDF" else name.lower()
        if name in _SOLVERS:
            texts.append(_entries(f"The method {name}.", _SOLVERS[name]))
        elif resources.files("odesolve._solvers").joinpath("tableaus", f"{file}.json").is_file():
            texts.append(_entries(f"The method {name}.", *read_method(file)["citation"]))
    inner = [solver.solver] if AbstractWrappedSolver in type(solver).__mro__ else []
    inner += [getattr(solver, name) for name in ("nonstiff", "stiff") if hasattr(solver, name)]
    return "\n\n".join([*texts, *filter(None, map(_solver, inner))]) or None


def _controller(stepsize_controller: Any, dt0: Any = 0) -> str | None:
    if isinstance(stepsize_controller, ClipStepSizeController):
        return _controller(stepsize_controller.controller, dt0)
    if not isinstance(stepsize_controller, PIDController):
        return None
    filters = _source("G. Söderlind", 2003, "Digital filters in adaptive time-stepping", "ACM TOMS 29(1)")
    return _entries("Adaptive steps.", filters) + "\n" + _entries("The first step.", _HAIRER) * (dt0 is None)


def _noise(terms: PyTree) -> str | None:
    if not any(isinstance(path, VirtualBrownianTree) for path in brownian_paths(terms)):
        return None
    return _entries(
        "The Brownian tree, its Lévy areas, and the wavelets that it is summed in.",
        _source(
            "A. Jelinčič, J. Foster, P. Kidger",
            2024,
            "Single-seed generation of Brownian paths and integrals for adaptive and high order SDE solvers",
            "arXiv:2405.06464",
        ),
        _source(
            "B. K. Alpert",
            1993,
            "A class of bases in $L^2$ for the sparse representation of integral operators",
            "SIAM Journal on Mathematical Analysis 24(1)",
        ),
    )


def _adjoint(adjoint: Any = None) -> str:
    if not isinstance(adjoint, BacksolveAdjoint):
        revolve = "Algorithm 799: revolve: an implementation of checkpointing for the reverse or adjoint mode"
        title = f"{revolve} of computational differentiation"
        return _entries(
            "Checkpoints, if you differentiate.", _source("A. Griewank, A. Walther", 2000, title, "ACM TOMS 26(1)")
        )
    authors = "R. T. Q. Chen, Y. Rubanova, J. Bettencourt, D. Duvenaud"
    sources = [_source(authors, 2018, "Neural Ordinary Differential Equations", "NeurIPS")]
    if getattr(adjoint.kwargs.get("stepsize_controller"), "norm", None) is adjoint_rms_seminorm:
        title = "``Hey, that's not an ODE'': Faster ODE Adjoints via Seminorms"
        sources.append(_source("P. Kidger, R. T. Q. Chen, T. Lyons", 2021, title, "ICML"))
    return _entries("The continuous adjoint.", *sources)


citation_rules: list[Callable[..., str | None]] = [_software, _solver, _controller, _noise, _adjoint]


def citation(*args: Any, **kwargs: Any) -> None:
    """Print BibTeX for the methods that `diffeqsolve` would use with these arguments, of which any may be left out.

    To add references, append a function to `odesolve.citation_rules`. It is called with those arguments that it names,
    if all that it needs were given, and returns text or `None`.

    Example:
        >>> import odesolve
        >>> odesolve.citation(solver=odesolve.Tsit5())  # doctest: +ELLIPSIS
        % odesolve runs on JAX...% The method Tsit5...
    """
    given, texts = inspect.signature(diffeqsolve).bind_partial(*args, **kwargs).arguments, []
    for rule in citation_rules:
        parameters = inspect.signature(rule).parameters
        takes_all = any(x.kind == x.VAR_KEYWORD for x in parameters.values())
        if all(name in given or x.default is not x.empty or x.kind == x.VAR_KEYWORD for name, x in parameters.items()):
            texts.append(rule(**{name: value for name, value in given.items() if takes_all or name in parameters}))
    print(_without_repeats("\n\n".join(text.strip() for text in texts if text)))


def _without_repeats(text: str) -> str:
    """BibTeX refuses a key that it has seen."""
    seen = set()

    def once(match: re.Match[str]) -> str:
        is_new = match[1] not in seen
        seen.add(match[1])
        return match[0] if is_new else f"% See {match[1]} above."

    return re.sub(r"@misc\{(\w+),\n.*?\n\}", once, text, flags=re.S)
