"""Writing the stored figures into the marked places of docs/benchmarks.md and the README."""

import re
from collections.abc import Sequence
from pathlib import Path

from . import plots
from .results import Run
from .timing import Row, times

_ROOT = Path(__file__).parents[1]
_MARKED = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.S)
# The README's name for each of its rows, and the row's own.
_HEADLINES = {
    "Twelve SciPy scripts, called again: the median against SciPy": "Median of the scripts",
    "Small stiff systems, against compiled libraries": "Geometric mean against the fastest compiled peer",
    "Eight published models: the median against libroadrunner": "Median against libroadrunner",
    "Small stiff systems, against Diffrax": "Geometric mean against Diffrax",
    "The Lorenz system, against Diffrax": "Lorenz to t = 100",
    "4,096 of them under `vmap`, on one core": "4,096 Lorenz to t = 10",
    "An SDE with a Brownian tree": "Euler–Maruyama, 1 path",
    "Training a neural ODE on 32 series": "32 series under `vmap`, softplus 64 × 2, 100 save times",
    "Training one of width 512": "A batch of 64 as one state, tanh 512 × 2",
}


def _table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in (head, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(head), *lines[1:], ""])


def _rows(run: Run, section: str | None = None) -> dict[str, Row]:
    names = [name for name in run["sections"] if name != "curves" and section in (None, name)]
    return {row[0]: Row(*row) for name in names for row in run["sections"][name]}


def _title(run: Run) -> str:
    return f"JAX {run['jax']}" if run["device"] == "cpu" else f"{run['device'].upper()}, JAX {run['jax']}"


def _section(runs: list[Run], name: str) -> str:
    columns = {_title(run): rows for run in runs if (rows := _rows(run, name))}
    if not columns:
        return "None has been measured.\n"
    works = dict.fromkeys(work for rows in columns.values() for work in rows)
    lines = [[work, *(rows[work].figure if work in rows else "" for rows in columns.values())] for work in works]
    return _table(["Work", *columns], lines)


def _speedups(runs: list[Run], works: dict[str, str], title: str) -> str:
    columns: dict[str, dict[str, Row]] = {}
    for run in (run for run in runs if _rows(run).keys() & works.values()):
        columns.setdefault(_title(run), {}).update(_rows(run))
    lines = [
        [name, *(times(x[work].speedup) if work in x else "" for x in columns.values())] for name, work in works.items()
    ]
    return _table([title, *columns], lines)


def _sections_of(run: Run) -> str:
    return ", ".join(f"`{name}`" for name in run["sections"]) if len(run["sections"]) <= 5 else "All others"


def _figures(runs: list[Run], name: str) -> str:
    on_cpu = [run for run in runs if run["device"] == "cpu"]
    if name == "machines":
        lines = [[_title(x), _sections_of(x), x["hardware"], ", ".join(x["versions"]), x["date"]] for x in runs]
        return _table(["Column", "Sections", "Hardware", "Versions", "Date"], lines)
    if name == "losses":
        rows = [row for run in runs for row in _rows(run).values()]
        return _speedups(runs, {row.work: row.work for row in rows if (row.speedup or 1) < 1}, "Work")
    if name == "headlines":
        return _speedups(on_cpu, _HEADLINES, "Speed-up on CPU")
    return _section(runs, name)


def rewrite(runs: list[Run]) -> None:
    for path in (_ROOT / "docs" / "benchmarks.md", _ROOT / "README.md"):
        text = _MARKED.sub(lambda match: match[1] + _figures(runs, match[2]) + match[3], path.read_text("utf-8"))
        path.write_text(text, "utf-8")
    if run := next((run for run in runs if "curves" in run["sections"]), None):
        plots.draw(run["sections"]["curves"], f"JAX {run['jax']}, {run['hardware']}", _ROOT / "docs" / "figures")
