"""The manual's site. Its API reference is written from `odesolve.__all__` and the docstrings, on every build."""

import inspect
import re
from pathlib import Path
from typing import Any

import odesolve
from odesolve._stored import HOMES

project = html_title = "odesolve"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_static_path, html_css_files = ["static"], ["wide.css"]
smartquotes_action = "D"
html_show_copyright = html_show_sourcelink = add_module_names = autodoc_inherit_docstrings = False
myst_heading_anchors = 3
autodoc_member_order = "bysource"
napoleon_use_ivar = True
maximum_signature_line_length = 90
toc_object_entries_show_parents = "hide"

# Each page takes the names whose modules start with one of these, unless an earlier page has.
_PAGES = {
    "Ensembles": ("_api.ensemble", "_api.reductions"),
    "Back ends": ("_native",),
    "Replacing Diffrax": ("_replace",),
    "Solving": ("_api", "_scipy", "_driver.saveat", "_core.results"),
    "Terms": ("_terms",),
    "Stiff solvers": ("_solvers.stiff", "_solvers.root_finder"),
    "SDE solvers": ("_solvers.stochastic",),
    "Solver base classes": ("_solvers.base", "_solvers.runge_kutta", "_solvers.tableau"),
    "ODE solvers": ("_solvers",),
    "Step control": ("_control",),
    "Events": ("_events",),
    "Progress": ("_driver",),
    "Adjoints and loops": ("_adjoints", "_loop"),
    "Brownian motion": ("_paths.brownian", "_paths.levy"),
    "Interpolation": ("_paths",),
}
_ORDER = ["Solving", "Terms", "ODE solvers", "Stiff solvers", "SDE solvers", "Step control", "Events", "Ensembles"]
_FIRST = [
    "solve_ivp",
    "solve_bvp",
    "odeint",
    "diffeqsolve",
    "Solution",
    "SaveAt",
    "ODETerm",
    "Tsit5",
    "PIDController",
    "Event",
    "ensemble",
]


def _entry(name: str) -> str:
    value = getattr(odesolve, name)
    if not inspect.isclass(value):
        return f".. autofunction:: odesolve.{name}\n"
    methods = [x for x, member in vars(value).items() if inspect.isfunction(member) or isinstance(member, property)]
    fields = getattr(value, "__dataclass_fields__", ())
    listed = ", ".join(x for x in methods if x[0] != "_" and x not in fields and vars(value)[x].__doc__)
    return f".. autoclass:: odesolve.{name}\n" + f"   :members: {listed}\n" * bool(listed)


def _write_reference(folder: Path) -> None:
    pages: dict[str, list[str]] = {title: [] for title in (*_ORDER, *_PAGES)}
    names = [name for name in odesolve.__all__ if callable(getattr(odesolve, name))]
    for name in sorted(names, key=lambda x: ([*_FIRST, x].index(x), x.startswith("Abstract"), x.lower())):
        # Sphinx orders a class's members by the source of its `__module__`, which is `odesolve` for `pickle`.
        getattr(odesolve, name).__module__ = HOMES[name]
        module = HOMES[name].removeprefix("odesolve.")
        pages[next(title for title, starts in _PAGES.items() if module.startswith(starts))].append(_entry(name))
    files = {title: title.lower().replace(" ", "-") for title in pages}
    pages["API"], files["API"] = [".. toctree::\n   :maxdepth: 1\n", *(f"   {x}" for x in files.values())], "index"
    folder.mkdir(exist_ok=True)
    for title, entries in pages.items():
        (folder / f"{files[title]}.rst").write_text("\n".join([title, "=" * len(title), "", *entries, ""]), "utf-8")


def _inline(match: re.Match[str]) -> str:
    if (code := match[1]) is None:
        return "\\" + match[0]
    marked = f":py:obj:`~odesolve.{code}`" if code in odesolve.__all__ else f"``{code}``"
    return marked + "\\ " * match.string[match.end() :][:1].isalnum()


def _from_markdown(app: Any, what: str, name: str, value: Any, options: Any, lines: list[str]) -> None:
    """Docstrings quote code as Markdown does, and have bars that mean nothing."""
    prose, *example = re.split(r"(?m)^(?=Example:)", "\n".join(lines))
    lines[:] = "".join([re.sub(r"`([^`]+)`|\|", _inline, prose), *example]).split("\n")


def _default(value: Any) -> str:
    if value is None or isinstance(value, int | float | str):
        return repr(value)
    if isinstance(value, odesolve.SaveAt):
        return "SaveAt(t1=True)"
    return getattr(value, "__name__", None) or f"{type(value).__name__}()"


def _signature(app: Any, what: str, name: str, value: Any, *_: Any) -> tuple[str, None] | None:
    """Without annotations, which are mostly `Any`, and with short defaults."""
    if not callable(value):
        return None
    if value is odesolve.RESULTS or name.split(".")[-1].startswith("Abstract"):
        return "", None
    parts = []
    for parameter in inspect.signature(value.__init__ if what == "class" else value).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(x.startswith("*") for x in parts):
            parts.append("*")
        bare = str(parameter.replace(annotation=parameter.empty, default=parameter.empty))
        parts.append(bare if parameter.default is parameter.empty else f"{bare}={_default(parameter.default)}")
    return f"({', '.join(x for x in parts if x != 'self')})", None


def setup(app: Any) -> None:
    _write_reference(Path(app.srcdir, "api"))
    app.connect("autodoc-process-docstring", _from_markdown, priority=100)  # Before Napoleon adds markup of its own.
    app.connect("autodoc-process-signature", _signature)
