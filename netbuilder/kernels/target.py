"""The CPU that kernels are built for."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass

from netbuilder.errors import ArgumentError
from netbuilder.kernels.caches import data_cache_bytes


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    def lanes(self, itemsize: int = 4) -> int:
        return self.vector_bytes // itemsize


def current_target() -> Target:
    """This CPU, as NUMBA_CPU_NAME, NUMBA_CPU_FEATURES and NETBUILDER_VECTOR_BITS describe it."""
    return _target(*map(os.environ.get, ("NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES", "NETBUILDER_VECTOR_BITS")))


@functools.cache
def _target(cpu: str | None, features: str | None, bits: str | None) -> Target:
    from llvmlite import binding

    triple = binding.get_process_triple()
    if features is None:
        features = "" if cpu == "generic" else binding.get_host_cpu_features().flatten()
    enabled = set(features.split(","))
    if bits is None:
        width = 64 if "+avx512f" in enabled else 32 if "+avx" in enabled else 16
        roomy = width == 64 or not triple.startswith("x86_64")
    elif bits in ("128", "256", "512"):
        width = int(bits) // 8
        roomy = width != 32  # The register files of NEON, AVX2 and AVX-512: an override gets their tiles.
    else:
        raise ArgumentError(f"NETBUILDER_VECTOR_BITS is {bits!r}. Set it to 128, 256 or 512, or unset it.")
    return Target(triple, cpu or binding.get_host_cpu_name(), features, width, 32 if roomy else 16)


def _cache_bytes(level: int, least: int, guess: int) -> int:
    return max(data_cache_bytes(level) or guess * 1024, least * 1024)


def first_level_cache_bytes() -> int:
    """The size of one core's L1 data cache, or a cautious guess."""
    return _cache_bytes(1, least=16, guess=32)


def second_level_cache_bytes() -> int:
    """The size of one core's L2 cache, or a cautious guess. It steers blocking, which never changes a result."""
    return _cache_bytes(2, least=256, guess=512)
