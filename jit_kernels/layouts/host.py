"""The CPU that code is compiled for: this one, or the one that `NUMBA_CPU_NAME` names."""

from __future__ import annotations

import functools
import os
import re
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import llvmlite.binding as llvm
from numpy._core._multiarray_umath import __cpu_features__

from ...base import system

# The registers that hold a wide multiply tell a CPU's vector width, without a table of CPU names.
_PROBE = """
define void @probe(ptr %p) {{
  %v = load {vector}, ptr %p
  %w = {multiply} {vector} %v, %v
  store {vector} %w, ptr %p
  ret void
}}
"""
_DOT = """
define i32 @probe(ptr %p, ptr %q) {{
  %a = load <16 x i8>, ptr %p
  %b = load <16 x i8>, ptr %q
  %x = {extend} <16 x i8> %a to <16 x i32>
  %y = sext <16 x i8> %b to <16 x i32>
  %z = mul <16 x i32> %x, %y
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %z)
  ret i32 %sum
}}
declare i32 @llvm.vector.reduce.add.v16i32(<16 x i32>)
"""
_SHUFFLE = """
define <64 x i8> @probe(<64 x i8> %v) {{
  %w = shufflevector <64 x i8> %v, <64 x i8> undef, <64 x i32> <{order}>
  ret <64 x i8> %w
}}
"""


class ByteProducts(Enum):
    """How a CPU sums the products of unsigned and signed bytes."""

    VNNI = "x86's vpdpbusd"
    PAIRS = "x86's pmaddubsw, which saturates, and pmaddwd"
    MIXED_DOT = "Arm's usdot"
    SIGNED_DOT = "Arm's sdot"
    PLAIN = "32-bit arithmetic"


class ObjectCode(NamedTuple):
    """A compiled object file, with what the loader must resolve for it."""

    code: bytes
    #: The symbols that it needs from the process.
    externals: list[str]
    #: Its variables that must point to a Numba environment.
    environments: list[str]

    def to_bytes(self) -> bytes:
        return f"{' '.join(self.externals)}\n{' '.join(self.environments)}\n".encode() + self.code

    @staticmethod
    def from_bytes(entry: bytes) -> ObjectCode:
        externals, environments, code = entry.split(b"\n", 2)
        return ObjectCode(code, externals.decode().split(), environments.decode().split())


@dataclass(frozen=True)
class Host:
    triple: str
    cpu: str
    features: str

    @property
    def architecture(self) -> str:
        """The architecture's name, such as "x86_64" or "aarch64", which macOS calls arm64."""
        return self.triple.partition("-")[0].replace("arm64", "aarch64")

    def machine(self) -> llvm.TargetMachine:
        # Without JITLink a routine's sections may lie too far apart for offsets of 32 bits.
        reloc, model = ("pic", "small") if system.HAS_JITLINK else ("static", "large")
        return llvm.Target.from_triple(self.triple).create_target_machine(
            self.cpu, self.features, opt=3, reloc=reloc, codemodel=model
        )

    @functools.cached_property
    def vector_bytes(self) -> int:
        return self._widest("fmul", "<16 x float>")

    @functools.cached_property
    def byte_products(self) -> ByteProducts:
        def code(extend: str) -> str:
            return self.machine().emit_assembly(llvm.parse_assembly(_DOT.format(extend=extend)))

        if "vpdpbusd" in (mixed := code("zext")):
            return ByteProducts.VNNI
        if self.architecture == "x86_64":
            # The first x86-64 cannot extend bytes in one step, and AVX has integers of 128 bits.
            is_whole = self._widest("mul", "<32 x i16>") == self.vector_bytes
            return ByteProducts.PAIRS if is_whole and "pmovzx" in mixed else ByteProducts.PLAIN
        if "usdot" in mixed:
            return ByteProducts.MIXED_DOT
        return ByteProducts.SIGNED_DOT if "sdot" in code("sext") else ByteProducts.PLAIN

    @functools.cached_property
    def permutes_bytes(self) -> bool:
        """Whether one instruction takes any of 128 bytes for each of 64 lanes, as with VBMI."""
        order = ", ".join(f"i32 {lane * 37 % 64}" for lane in range(64))
        code = self.machine().emit_assembly(llvm.parse_assembly(_SHUFFLE.format(order=order)))
        return re.search(r"vpermb.*zmm", code) is not None

    def _widest(self, multiply: str, vector: str) -> int:
        probe = llvm.parse_assembly(_PROBE.format(multiply=multiply, vector=vector))
        found = "".join(re.findall(r"mul.*", self.machine().emit_assembly(probe)))
        return 64 if "zmm" in found else 32 if "ymm" in found else 16

    @property
    def lanes(self) -> int:
        """The elements in a vector of a loop kernel, whatever their dtype."""
        return self.vector_bytes // 4

    @property
    def registers(self) -> int:
        return 32 if self.vector_bytes == 64 or self.architecture == "aarch64" else 16

    def window_rows(self, vectors: int) -> int:
        """Returns the rows of a panel's register tile. Each row takes a general register too.

        LLVM may load an element of every row ahead, for which 8 rows by 3 vectors leave no room.
        """
        return min(8 if vectors < 3 else 7, self.registers * 3 // 4 // vectors)

    @property
    def tile_rows(self) -> int:
        """The rows of a matmul's register tile, whose sums fill three quarters of the registers."""
        return self.registers // 4


@functools.cache
def host() -> Host:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    cpu, features = os.environ.get("NUMBA_CPU_NAME"), os.environ.get("NUMBA_CPU_FEATURES")
    triple = system.target_triple(llvm.get_process_triple())
    if features is None:
        features = "" if cpu else _own_features()
        if os.environ.get("NUMBA_ENABLE_AVX") == "0" and triple.startswith("x86_64"):
            features = f"{features},-avx".lstrip(",")  # Last, it turns off all that needs AVX too.
    return Host(triple, cpu or llvm.get_host_cpu_name(), features)


def _own_features() -> str:
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:  # On macOS, LLVM knows an Arm CPU by its name alone.
        return ""
    if __cpu_features__.get("ASIMDDP"):  # LLVM infers it only from the names that it knows.
        features["dotprod"] = True
    return features.flatten()
