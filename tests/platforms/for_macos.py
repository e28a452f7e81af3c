"""A pytest plugin that also compiles, for a Mac with an ARM CPU, each kernel that the tests have used.

    NETBUILDER_VECTOR_BITS=128 pytest -p tests.platforms.for_macos tests/kernels

It cannot run them. It fails if one does not compile, or would call a function that macOS lacks.
"""

import re

import pytest
from llvmlite import binding

from netbuilder.kernels.builder import Builder
from netbuilder.kernels.jitted import Jitted
from netbuilder.kernels.target import Target
from netbuilder.runtime import native

MAC = Target("arm64-apple-darwin23.0.0", "apple-m1", "", vector_bytes=16, registers=32)
_IN_LIBSYSTEM = {"bzero", "memcpy", "memmove", "memset", "__chkstk_darwin", "__sincosf_stret", "__sincos_stret"}


def foreign_calls(kernel):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    if isinstance(kernel, Jitted):
        module = native._from_numba(kernel)
    else:
        kernel.write(builder := Builder(MAC))
        module = binding.parse_assembly(builder.module())
    native._object_code(module, "kernel", MAC)
    called = set(re.findall(r"\bbl?\s+_(\w+)", native._machine(MAC).emit_assembly(module)))
    return (
        called - {each.name for each in module.functions if not each.is_declaration} - native._EXTERNAL - _IN_LIBSYSTEM
    )


@pytest.fixture(scope="session", autouse=True)
def compile_for_macos():
    yield
    # The executor's assembly is chosen by the CPU that numba runs on, so only a run on ARM covers it.
    kernels = {kernel for kernel, target in native._loaded if target.vector_bytes == MAC.vector_bytes}
    kernels = {kernel for kernel in kernels if getattr(kernel, "module", "") != "netbuilder.runtime.executor"}
    assert kernels, "No kernel had NEON's vectors. Set NETBUILDER_VECTOR_BITS=128."
    assert {kernel: calls for kernel in kernels if (calls := foreign_calls(kernel))} == {}
    print(f"\n{len(kernels)} kernels compile for macOS.")
