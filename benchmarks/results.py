"""The latest figures: a file in `results/` for each kind of device, with an entry for each section."""

import contextlib
import datetime
import json
import os
import platform
import re
import subprocess
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import jax

from odesolve._native.target import host

_FOLDER = Path(__file__).with_name("results")
_PACKAGES = "jax diffrax equinox scipy pydiffsol numbalsoda heyoka jitcdde libroadrunner llvmlite".split()  # noqa: SIM905
# Only these can change a figure. So sections share a commit even if results or docs were committed between them.
_MEASURED = "odesolve", "benchmarks", ":!benchmarks/results"


class Setting(NamedTuple):
    """Where and when a section was measured."""

    commit: str | None  # `None` if it is not known. It ends in "-dirty" if the code had uncommitted changes.
    machine: str
    date: str
    versions: dict[str, str]


class Section(NamedTuple):
    setting: Setting
    rows: Sequence[Any]


def _commit() -> str | None:
    def git(*arguments: str) -> str:
        command = ["git", *arguments, "--", *_MEASURED]
        return subprocess.run(command, cwd=_FOLDER.parents[1], capture_output=True, text=True, check=True).stdout

    try:
        return git("log", "-1", "--format=%h").strip() + ("-dirty" if git("status", "--porcelain") else "")
    except (OSError, subprocess.CalledProcessError):  # A copy of the files, with no repository.
        return None


def _machine() -> str:
    if jax.default_backend() != "cpu":
        return jax.devices()[0].device_kind
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    simd = f"{host().cpu}, {8 * host().vector_bytes}-bit SIMD"
    return f"{os.cpu_count()} cores of {model[1] if model else platform.processor()} ({simd})"


def present_setting() -> Setting:
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return Setting(_commit(), _machine(), str(datetime.date.today()), versions)


def load(device: str) -> dict[str, Section]:
    path = _FOLDER / f"{device}.json"
    stored = json.loads(path.read_text("utf-8")) if path.exists() else {}
    return {name: Section(Setting(**entry["setting"]), entry["rows"]) for name, entry in stored.items()}


def load_all() -> dict[str, dict[str, Section]]:
    return {path.stem: load(path.stem) for path in sorted(_FOLDER.glob("*.json"))}


def store(device: str, sections: Mapping[str, Section]) -> Path:
    """Replace these sections and keep the others. Each row has a line of its own, so that a diff is easy to read."""
    entries = []
    for name, (setting, rows) in {**load(device), **sections}.items():
        lines = ",\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
        entries.append(f'"{name}": {{"setting": {json.dumps(setting._asdict())}, "rows": [\n{lines}\n]}}')
    path = _FOLDER / f"{device}.json"
    path.write_text("{\n" + ",\n".join(entries) + "\n}\n", "utf-8")
    return path
