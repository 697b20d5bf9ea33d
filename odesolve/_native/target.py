"""The processor for which code is made."""

import functools
import importlib
from dataclasses import dataclass
from typing import Any

_LIBM = (
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "cos", "cosh", "erf", "erfc", "exp", "exp2",
    "expm1", "fmod", "lgamma", "log", "log1p", "log2", "pow", "sin", "sinh", "tan", "tanh",
)  # fmt: skip
# What a kernel may call in the C library, itself or by LLVM's doing.
SYMBOLS = (*_LIBM, *(f"{name}f" for name in _LIBM), "memcpy", "memmove", "memset")


def llvm() -> Any:
    """llvmlite's bindings. Their library may fail to load, which must not fail the import of odesolve."""
    return importlib.import_module("llvmlite.binding")


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str

    @functools.cached_property
    def vector_bytes(self) -> int:
        """The size of a SIMD register, or 0 for a processor or system that is not supported."""
        features = self.features.split(",")
        if "linux" not in self.triple and "darwin" not in self.triple:
            return 0
        if self.triple.startswith("x86_64") and {"+avx2", "+fma"} <= set(features):
            return 64 if "+avx512dq" in features else 32
        return 16 if self.triple.startswith(("aarch64", "arm64")) else 0

    @property
    def registers(self) -> int:
        return 16 if self.vector_bytes == 32 else 32

    def machine(self) -> Any:
        return (
            llvm()
            .Target.from_triple(self.triple)
            .create_target_machine(self.cpu, self.features, opt=2, reloc="pic", codemodel="small", jit=True)
        )


@functools.cache
def host() -> Target:
    llvm().initialize_native_target()
    llvm().initialize_native_asmprinter()
    try:
        features = llvm().get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system. The processor's name then implies them.
        features = ""
    return Target(llvm().get_process_triple(), llvm().get_host_cpu_name(), features)
