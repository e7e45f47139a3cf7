"""The CPU that code is compiled for: this one, or the one that `NUMBA_CPU_NAME` names."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass
from typing import NamedTuple

import llvmlite.binding as llvm

# Which registers hold a wide sum tells what a CPU name implies, without a table of names.
_PROBE = """
define void @probe(ptr %p) {
  %v = load <16 x float>, ptr %p
  %w = fadd <16 x float> %v, %v
  store <16 x float> %w, ptr %p
  ret void
}
"""


class ObjectCode(NamedTuple):
    code: bytes
    #: The symbols that it needs from the process.
    externals: list[str]
    #: Its variables that must point to a Numba environment.
    environments: list[str]


@dataclass(frozen=True)
class Host:
    triple: str
    cpu: str
    features: str

    def machine(self) -> llvm.TargetMachine:
        return llvm.Target.from_triple(self.triple).create_target_machine(
            self.cpu, self.features, opt=3, reloc="pic", codemodel="small"
        )

    @functools.cached_property
    def vector_bytes(self) -> int:
        assembly = self.machine().emit_assembly(llvm.parse_assembly(_PROBE))
        return 64 if "zmm" in assembly else 32 if "ymm" in assembly else 16

    @property
    def lanes(self) -> int:
        """The elements in a vector of a loop kernel, whatever their dtype."""
        return self.vector_bytes // 4

    @property
    def registers(self) -> int:
        return 32 if self.vector_bytes == 64 or self.triple.startswith(("aarch64", "arm64")) else 16

    def window_rows(self, vectors: int) -> int:
        """Rows of a convolution's register tile. Each takes a general register too."""
        return min(8, self.registers * 3 // 4 // vectors)

    @property
    def tile_rows(self) -> int:
        """Rows of a product's register tile, whose sums fill three quarters of the registers."""
        return self.registers // 4


@functools.cache
def host() -> Host:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    cpu, features = os.environ.get("NUMBA_CPU_NAME"), os.environ.get("NUMBA_CPU_FEATURES")
    if features is None:
        features = "" if cpu else llvm.get_host_cpu_features().flatten()
    return Host(llvm.get_process_triple(), cpu or llvm.get_host_cpu_name(), features)
