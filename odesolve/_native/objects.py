"""Machine code from the text of a module. It is kept in memory, and beside JAX's persistent cache if that is on."""

import contextlib
import functools
import hashlib
import itertools
import os
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .._core.lazy import jax
from .target import Target, host, llvm

_libraries = itertools.count()
_compiler = ThreadPoolExecutor(1, "odesolve_llvm")


def optimised(text: str, machine: Any) -> Any:
    """The emitter has done most of what LLVM's usual passes would, in a fraction of their time."""
    module = llvm().parse_assembly(text, llvm().create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = llvm().create_new_module_pass_manager()
    passes.add_aggressive_dce_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm().create_pass_builder(machine, llvm().create_pipeline_tuning_options(1)))
    return module


def object_code(text: str, target: Target) -> bytes:
    machine = target.machine()
    return machine.emit_object(optimised(text, machine))


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def _cached_object_code(text: str, folder: str | None) -> bytes:
    """A file begins with the digest of the rest, since LLVM would abort on a damaged one."""
    if folder is None:
        return object_code(text, host())
    path = Path(folder, "odesolve", _digest(f"{llvm().llvm_version_info}{host()}{text}".encode()).hex())
    with contextlib.suppress(OSError):
        if (stored := path.read_bytes())[:32] == _digest(stored[32:]):
            return stored[32:]
    data = object_code(text, host())
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(_digest(data) + data)
        os.replace(file.name, path)
    return data


def _cache_folder() -> str | None:
    folder = jax.config.jax_enable_compilation_cache and jax.config.jax_compilation_cache_dir  # type: ignore[attr-defined]
    return str(folder) if folder and "://" not in str(folder) else None


def host_code(text: str) -> bytes:
    return _cached_object_code(text, _cache_folder())


@functools.cache
def _linker() -> Any:
    """JITLink keeps an object's code and data together, which their relative addresses need."""
    return llvm().create_lljit_compiler(use_jit_link=True)


def loaded(data: bytes, *symbols: str) -> Any:
    """It gives the addresses of the `symbols`, and the code lives as long as it does."""
    library = llvm().JITLibraryBuilder().add_object_img(data).add_current_process()
    for symbol in symbols:
        library.export_symbol(symbol)
    return library.link(_linker(), f"odesolve_{next(_libraries)}")


@functools.lru_cache(64)
def compiled(text: str) -> Future[Any]:
    """On another thread, while JAX goes on tracing."""
    folder, done = _cache_folder(), Future[Any]()

    def load() -> Any:
        return loaded(_cached_object_code(text, folder), "kernel")

    with contextlib.suppress(RuntimeError):  # Once the main thread has ended, Python starts no other.
        return _compiler.submit(load)
    done.set_result(load())
    return done
