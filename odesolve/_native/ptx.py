"""PTX, which NVIDIA's driver compiles for its GPU, from the text of a module."""

import functools
import os
import sys
from pathlib import Path

import llvmlite.binding as llvm

from .target import CUDA


@functools.cache
def libdevice() -> Path | None:
    """NVIDIA's elementary functions, which XLA needs too: from JAX's CUDA wheels, or from a toolkit."""
    wheels = [Path(folder, "nvidia", name) for folder in sys.path for name in ("cu13", "cuda_nvcc")]
    named = [os.environ[x] for x in ("CUDA_ROOT", "CUDA_HOME") if x in os.environ]
    roots = *wheels, *map(Path, [*named, sys.prefix, "/usr/local/cuda", "/opt/cuda"])
    return next((path for x in roots if (path := x / "nvvm/libdevice/libdevice.10.bc").is_file()), None)


def _link_libdevice(module: llvm.ModuleRef, context: llvm.ContextRef) -> None:
    """Its functions have libm's names, after a prefix."""
    wanted = [x for x in module.functions if x.is_declaration and not x.name.startswith("llvm.")]
    if not wanted:
        return
    for function in wanted:
        function.name = f"__nv_{function.name}"
    library = llvm.parse_bitcode(libdevice().read_bytes(), context)  # type: ignore[union-attr]
    library.triple, library.data_layout = module.triple, module.data_layout
    for function in library.functions:
        if not function.is_declaration:
            function.linkage = "linkonce_odr"  # Then only those that are used come along.
    module.link_in(library)


def ptx(text: str) -> bytes:
    machine, context = CUDA.machine(), llvm.create_context()
    module = llvm.parse_assembly(text, context)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    _link_libdevice(module, context)
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(1))
    builder.getModulePassManager().run(module, builder)
    return machine.emit_assembly(module).encode()
