"""CVODE, CVODES and IDA, compiled with a problem that is written in C.

They need a C compiler and an optimised SUNDIALS 7 with KLU and LAPACK, in the folder that `SUNDIALS_PREFIX` names.
conda-forge has one. Debian 12's SUNDIALS 6 is compiled without optimisation, and would flatter odesolve.
"""

import ctypes
import os
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import numpy as np

from .kinetics import Network

Solve = Callable[[float], np.ndarray]
"""From `rtol` to the answer, which the next call overwrites. It is NaN after a failure."""
Algebra = Literal["dense", "LAPACK", "KLU"]

_LIBRARIES = "core nvecserial sunlinsoldense sunlinsolklu sunlinsollapackdense sunmatrixdense sunmatrixsparse"


def _prefix() -> Path:
    prefix = Path(os.environ.get("SUNDIALS_PREFIX", "/usr")).resolve()
    if not (prefix / "include" / "sundials" / "sundials_core.h").exists():
        raise SystemExit(
            f"`SUNDIALS_PREFIX` must name a folder that holds SUNDIALS 7, but {prefix} has none. "
            "Install it with `micromamba create -p FOLDER -c conda-forge sundials`."
        )
    return prefix


def _compiled(program: str, header: str) -> Any:
    here, prefix = Path(__file__).parent, _prefix()
    options = ["-O3", "-march=native", "-shared", "-fPIC", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib"]
    libraries = [f"-lsundials_{name}" for name in (program, *_LIBRARIES.split())]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "problem.h").write_text(header)
        includes = [f"-I{path}" for path in (folder, here, prefix / "include", prefix / "include" / "suitesparse")]
        library = Path(folder, "run.so")
        subprocess.run(["cc", *options, *includes, here / f"{program}.c", "-o", library, *libraries], check=True)
        run = ctypes.CDLL(str(library)).run
    run.argtypes = [*[ctypes.c_void_p] * 4, ctypes.c_int, ctypes.c_double, ctypes.c_double]
    return run


def _bound(run: Any, y0: Any, args: Any, ts: Any, out: np.ndarray, atol_over_rtol: float) -> Solve:
    # Unlike a bare address, each of these keeps its array alive.
    pointers = [np.ascontiguousarray(x, float).ctypes.data_as(ctypes.c_void_p) for x in (y0, args, ts, out)]
    saves = np.size(ts)
    return lambda rtol: out if run(*pointers, saves, rtol, rtol * atol_over_rtol) == 0 else np.nan * out


def compiled_cvode(header: str, y0: np.ndarray, args: np.ndarray, ts: Any, atol_over_rtol: float) -> Solve:
    """The state at one time, or a row for each of several."""
    return _bound(_compiled("cvode", header), y0, args, ts, np.empty((*np.shape(ts), len(y0))), atol_over_rtol)


def compiled_adjoint(header: str, y0: np.ndarray, args: np.ndarray, ts: Any, atol_over_rtol: float) -> Solve:
    """The gradient in `args` of the header's loss."""
    return _bound(_compiled("cvodes", header), y0, args, ts, np.empty(len(args)), atol_over_rtol)


def compiled_ida(header: str, y0: np.ndarray, yp0: np.ndarray, args: np.ndarray, t1: float) -> Solve:
    """From a consistent start, with `atol` equal to `rtol`."""
    return _bound(_compiled("ida", header), np.r_[y0, yp0], args, t1, np.empty(len(y0)), 1)


def declarations(sizes: dict[str, float], tables: dict[str, np.ndarray]) -> str:
    lines = [f"#define {name} ({size})" for name, size in sizes.items()]
    for name, table in tables.items():
        kind = "double" if table.dtype.kind == "f" else "int"
        lines.append(f"static const {kind} {name}[] = {{{', '.join(map(repr, table.ravel().tolist()))}}};")
    return "\n".join([*lines, ""])


def _products(network: Network) -> np.ndarray:
    none = len(network.y0)
    return np.array([[*np.flatnonzero(column > 0), none][:2] for column in network.stoichiometry.T]).T


def _jacobian_terms(network: Network) -> np.ndarray:
    """The row, column, reaction and other reactant of each term."""
    rows, reactions = np.nonzero(network.stoichiometry)
    first, second = network.first[reactions], network.second[reactions]
    terms = np.hstack([[rows, first, reactions, second], [rows, second, reactions, first]])
    return terms[:, terms[1] < len(network.y0)]


def _layout(rows: np.ndarray, columns: np.ndarray, size: int, algebra: Algebra) -> str:
    if algebra != "KLU":
        return declarations({"LAPACK": 1} if algebra == "LAPACK" else {}, {"SLOT": columns * size + rows})
    places = np.union1d(rows * size + columns, np.arange(size) * (size + 1))
    starts, slots = np.searchsorted(places, size * np.arange(size + 1)), np.searchsorted(places, rows * size + columns)
    return declarations({"NONZEROS": len(places)}, {"ROW_STARTS": starts, "COLUMNS": places % size, "SLOT": slots})


def network_in_c(network: Network, algebra: Algebra) -> str:
    """The header for `cvode.c` and `cvodes.c`."""
    (rows, columns, reactions, partners), (third, fourth) = _jacobian_terms(network), _products(network)
    sizes = {"N": len(network.y0), "RATES": len(network.rates), "SAVES": len(network.ts), "TERMS": len(rows)}
    tables = {"FIRST": network.first, "SECOND": network.second, "THIRD": third, "FOURTH": fourth}
    tables |= {"REACTION": reactions, "PARTNER": partners, "SIGN": network.stoichiometry[rows, reactions]}
    tables |= {"WEIGHTS": network.weights}
    return declarations(sizes, tables) + _layout(rows, columns, sizes["N"], algebra) + '#include "kinetics.h"\n'
