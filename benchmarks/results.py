"""The latest figures: a file in `results/` for each kind of device and minor version of JAX."""

import contextlib
import datetime
import json
import os
import platform
import re
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import jax

from odesolve._native.target import host

_FOLDER = Path(__file__).with_name("results")
_PACKAGES = ("diffrax", "equinox", "scipy", "pydiffsol", "numbalsoda", "heyoka", "jitcdde", "llvmlite")
Run = dict[str, Any]


def _hardware() -> str:
    if jax.default_backend() != "cpu":
        return jax.devices()[0].device_kind
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    simd = f"{host().cpu}, {8 * host().vector_bytes}-bit SIMD"
    return f"{os.cpu_count()} cores of {model[1] if model else platform.processor()} ({simd})"


def _setting() -> Run:
    versions = [f"Python {platform.python_version()}"]
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{name} {metadata.version(name)}")
    return {"device": jax.default_backend(), "jax": jax.__version__, "hardware": _hardware(), "versions": versions}


def store(section: str, rows: Sequence[Any]) -> Path:
    """A file lists runs, each in one setting. A section moves to the run of the present one."""
    setting = _setting()
    path = _FOLDER / "{}-jax-{}.{}.json".format(setting["device"], *jax.__version_info__)
    runs = json.loads(path.read_text("utf-8")) if path.exists() else []
    if (own := next((run for run in runs if setting.items() <= run.items()), None)) is None:
        runs.append(own := setting | {"date": "", "sections": {}})
    for run in runs:
        run["sections"].pop(section, None)
    own["date"], own["sections"][section] = str(datetime.date.today()), rows
    _FOLDER.mkdir(exist_ok=True)
    text = json.dumps([run for run in runs if run["sections"]], ensure_ascii=False)
    path.write_text(re.sub(r'(?<=[\[ ])(?=\[")', "\n", text).replace(" \n", "\n") + "\n", "utf-8")
    return path


def load() -> list[Run]:
    """With the CPU first, and then the newest JAX."""
    runs = [run for path in _FOLDER.glob("*.json") for run in json.loads(path.read_text("utf-8"))]
    return sorted(runs, key=lambda run: (run["device"], [-int(x) for x in run["jax"].split(".")[:2]]))
