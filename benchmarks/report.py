"""Writing the stored figures into the marked places of the manual and the README.

A table's mark names its sections. It shows their chosen rows, and every row that loses or misses its target.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from . import plots
from .results import Section
from .timing import Row, times

Sections = Mapping[str, Section]

_ROOT = Path(__file__).parents[1]
_PAGES = "README.md", "docs/benchmarks.md", "docs/accelerators.md"
_MARKED = re.compile(r"(<!-- figures: ([\w ]+) -->\n).*?(<!-- end -->)", re.S)
# The README's name for each of its rows, and the row's own.
_HEADLINES = {
    "Twelve SciPy scripts, called again: the median against SciPy": "Median of the scripts",
    "Whole SciPy scripts as processes, run again with new numbers": "Run again: the median",
    "The same on their very first run": "With an empty cache: the median",
    "Small stiff systems, against compiled libraries": "Geometric mean against the fastest compiled peer",
    "Eight published models: the median against libroadrunner": "Median against libroadrunner",
    "Small stiff systems, against Diffrax": "Geometric mean against Diffrax",
    "The Lorenz system, against Diffrax": "Lorenz to t = 100",
    "4,096 of them under `vmap`, on one core": "4,096 Lorenz to t = 10",
    "An SDE with a Brownian tree": "Euler–Maruyama, 1 path",
    "Training a neural ODE on 32 series": "32 series under `vmap`, softplus 64 × 2, 100 save times",
    "Training one of width 512": "A batch of 64 as one state, tanh 512 × 2",
}
# For each section, a pattern that finds the names of its chosen rows.
_CHOSEN = {
    "single": r"^Lorenz to|^Pleiades|64 in one state",
    "ivp": r"^(SIR|Duffing|Median)",
    "odeint": r"^Median",
    "whole": r":.*, by",
    "everyday": r"^(Median|`sol)",
    "scalar_code": r".",
    "stiff": r"^Geometric mean",
    "models": r"^(Median|Gradients that fail)",
    "daes": r".",
    "steady": r".",
    "boundary": r".",
    "large": r"64 × 64|1,000 species",
    "large_gradients": r"1,000 species.*CVODES",
    "large_default": r"^Gray.*our best",
    "training": r"^(32 series.* 100 save times|A batch.*512|A convolutional)",
    "dependents": r"gradient",
    "taylor": r"^4,096 Lorenz at 9",
    "batches": r"^4,096 Lorenz to|in C$|gradients, 20|rober",
    "ensemble": r"^From|memory",
    "events": r"^100 bounces|against none",
    "switches": r"list of times.*stepping|in the state|spikes",
    "delays": r"^Mackey–Glass, against",
    "driven": r"^Euler–Maruyama, (1 path$|4,096)|adaptive",
    "first": r": (Lorenz|Lotka–Volterra gradient|`hires` with BDF)$",
    "backends": r"^Within",
    "global_error": r"^All estimates",
    "scaling": r"^Steps of a gradient",
    "launches": r".",
    "accelerator": r".",
    "accelerator_large": r".",
    "accelerator_driven": r".",
}


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in (head, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(head), *lines[1:], ""])


def _rows(sections: Sections, names: Iterable[str]) -> list[Row]:
    """The section `curves` holds the points of the diagrams, not rows."""
    return [Row(*row) for name in names if name in sections and name != "curves" for row in sections[name].rows]


def _loses(row: Row) -> bool:
    return row.speedup is not None and row.speedup < 1


def _cell(row: Row) -> str:
    figure = f"**{row.figure}**" if _loses(row) else row.figure
    return f"{figure} (target: {row.target})" if row.missed and row.target else figure


def _topic(sections: Sections, names: Sequence[str]) -> str:
    lines = [
        [row.work, _cell(row)]
        for name in names
        for row in _rows(sections, [name])
        if row.missed or _loses(row) or (name in _CHOSEN and re.search(_CHOSEN[name], row.work))
    ]
    return _table(["Work", "Result"], lines) if lines else "None has been measured.\n"


def _headlines(sections: Sections) -> str:
    speedups = {row.work: row.speedup for row in _rows(sections, sections)}
    lines = [[name, times(speedup)] for name, work in _HEADLINES.items() if (speedup := speedups.get(work))]
    return _table(["Work, on CPU", "Speed-up"], lines)


def _counts(sections: Sections) -> str:
    rows = _rows(sections, sections)
    lost, missed = sum(map(_loses, rows)), sum(row.missed for row in rows if row.target)
    return f"Of the {len(rows)} stored rows, {lost} are slower than the peer and {missed} miss a target that we set.\n"


def _origin(sections: Sections) -> str:
    """One line that says at which commit and on which machine each section was measured."""
    groups: dict[str, list[str]] = {}
    for name, (setting, _) in sections.items():
        commit = f"commit `{setting.commit}`" if setting.commit else "commits that were not recorded"
        groups.setdefault(f"at {commit}, on {setting.machine} with JAX {setting.versions['jax']}", []).append(name)
    *others, commonest = sorted(groups, key=lambda origin: len(groups[origin]))
    if not others:
        return f"All were measured {commonest}.\n"
    parts = [f"{', '.join(f'`{name}`' for name in groups[origin])} {origin}" for origin in others]
    return f"The sections were not all measured together: {'; '.join(parts)}; the rest {commonest}.\n"


def _figures(devices: Mapping[str, Sections], mark: str) -> str:
    """A mark may begin with a device, and otherwise means the CPU."""
    device, *names = mark.split() if mark.split()[0] in ("gpu", "tpu", "h100") else ["cpu", *mark.split()]
    if not (sections := devices.get(device)):
        return "None has been measured.\n"
    summaries = {"headlines": _headlines, "counts": _counts, "origin": _origin}
    return summaries[names[0]](sections) if names[0] in summaries else _topic(sections, names)


def describe(row: Row) -> str:
    verdict = f": {'misses' if row.missed else 'meets'} {row.target}" if row.target else ""
    return f"{row.work}: {row.figure}{verdict}"


def print_all(devices: Mapping[str, Sections]) -> None:
    for sections in devices.values():
        for name, ((commit, machine, date, _), _) in sections.items():
            heading = f"\n{name}: commit {commit or 'not recorded'}, {machine}, {date}"
            print(heading, *map(describe, _rows(sections, [name])), sep="\n  ")


def rewrite(devices: Mapping[str, Sections]) -> None:
    placed = {"curves"}
    for path in (_ROOT / page for page in _PAGES):
        text = _MARKED.sub(lambda match: match[1] + _figures(devices, match[2]) + match[3], path.read_text("utf-8"))
        path.write_text(text, "utf-8")
        placed.update(name for match in _MARKED.finditer(text) for name in match[2].split())
    if curves := devices.get("cpu", {}).get("curves"):
        caption = f"JAX {curves.setting.versions['jax']}, {curves.setting.machine}"
        plots.draw(curves.rows, caption, _ROOT / "docs" / "figures")
    if hidden := {name for sections in devices.values() for name in sections} - placed:
        raise SystemExit(f"No table shows the sections {sorted(hidden)}. Add them to a mark in docs/benchmarks.md.")
