"""Work–precision diagrams."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

# Okabe and Ito's colours, which people with colour blindness can tell apart.
_COLOURS = {
    "odesolve": "#0072B2",
    "Diffrax": "#D55E00",
    "SciPy": "#009E73",
    "CVODE": "#333333",
    "diffsol": "#CC79A7",
    "numbalsoda": "#E69F00",
    "heyoka": "#56B4E9",
}
_STYLES = ("-o", "--s", ":^", "-.D")
_FIGURES = {
    "nonstiff": [["arenstorf", "pleiades"]],
    "stiff": [["rober", "hires"], ["vdpol", "pollu"]],
    "headline": [["arenstorf", "hires"]],
}
# In the README, a library is drawn with one method on each problem.
_HEADLINE = {
    "arenstorf": ("odesolve DOP853", "Diffrax Dopri8", "SciPy DOP853", "diffsol Tsit45", "numbalsoda DOP853", "heyoka"),
    "hires": ("odesolve Rodas5P", "Diffrax Kvaerno5", "SciPy LSODA", "CVODE", "diffsol BDF", "numbalsoda LSODA"),
}
_TITLES = {"arenstorf": "Arenstorf's orbit (not stiff)", "hires": "HIRES (stiff)"}


def _panel(ax: Any, curves: Sequence[Any], title: str) -> None:
    libraries = [solver.split()[0] for _, solver, _ in curves]
    for i, (library, (_, solver, points)) in enumerate(zip(libraries, curves, strict=True)):
        digits, seconds = np.reshape(points, (-1, 2)).T
        style = {"color": _COLOURS[library], "linewidth": 2.2 if library == "odesolve" else 1.2, "markersize": 3}
        ax.semilogy(digits, 1e3 * seconds, _STYLES[libraries[:i].count(library)], label=solver, **style)
    ax.set(title=title, xlabel="correct digits", ylabel="time in ms", xlim=(1, 11))
    ax.yaxis.set_major_formatter("{x:g}")
    ax.grid(alpha=0.25)
    ax.spines[["top", "right"]].set_visible(False)


def draw(curves: Sequence[Any], setting: str, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for name, grid in _FIGURES.items():
        is_headline = name == "headline"
        figure = Figure((9.5, 3.1 if is_headline else 0.6 + 3.4 * len(grid)), layout="constrained")
        legend = {}
        for problem, ax in figure.subplot_mosaic(grid).items():
            own = [x for x in curves if x[0] == problem and (not is_headline or x[1] in _HEADLINE[problem])]
            _panel(ax, own, _TITLES[problem] if is_headline else problem)
            legend |= {line.get_label().split()[0] if is_headline else line.get_label(): line for line in ax.lines}
        figure.legend(legend.values(), legend, loc="outside right center", frameon=False, fontsize=9)
        figure.supxlabel(f"Lower is faster. {setting}.", fontsize=8, color="gray")
        figure.savefig(folder / f"{name}.png", dpi=120)
