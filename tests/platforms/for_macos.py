"""Compiles kernels for a Mac with an ARM CPU, on Linux or a Mac. It cannot run them.

    NETBUILDER_VECTOR_BITS=128 python -m pytest -p tests.platforms.for_macos --keep-kernels=FOLDER tests/kernels
    python -m tests.platforms.for_macos FOLDER

As a pytest plugin, it keeps the source of each kernel that the tests have used. As a program, it compiles those with
the llvmlite at hand, and fails if one does not compile or would call a function that macOS lacks.
"""

import hashlib
import pickle
import struct
import sys
from pathlib import Path
from unittest import mock

import llvmlite
from llvmlite import binding

from netbuilder.kernels.builder import Builder
from netbuilder.kernels.jitted import Jitted
from netbuilder.kernels.target import Target
from netbuilder.runtime import native

MAC = Target("arm64-apple-darwin23.0.0", "apple-m1", "", vector_bytes=16, registers=32)
_IN_LIBSYSTEM = {"bzero", "memcpy", "memmove", "memset", "__chkstk_darwin", "__sincosf_stret", "__sincos_stret"}
_MACH_O = b"\xcf\xfa\xed\xfe"
_SYMBOL_TABLE, _UNDEFINED = 2, 1  # A load command and a type of symbol in Mach-O.


def pytest_addoption(parser):
    parser.addoption("--keep-kernels", type=Path, required=True, help="The folder for the kernels' sources")


def pytest_sessionfinish(session):
    folder = session.config.getoption("keep_kernels")
    folder.mkdir(parents=True, exist_ok=True)
    for kernel, target in native._loaded:
        if isinstance(kernel, Jitted):
            name, suffix, source = kernel.function, "pickle", pickle.dumps(kernel)
        elif target.vector_bytes == MAC.vector_bytes:
            kernel.write(builder := Builder(MAC))
            name, suffix, source = type(kernel).__name__, "ll", builder.module().encode()
        else:
            continue
        (folder / f"{name}.{hashlib.md5(source).hexdigest()}.{suffix}").write_bytes(source)


def from_numba(kernel):
    """llvmlite assembles only this CPU's instructions. So the executor's three are blank here, and left to qemu."""
    from netbuilder.kernels import intrinsics

    assembly = intrinsics._assembly

    def blank(builder, text, *rest):
        return assembly(builder, "", *rest)

    with mock.patch.multiple(intrinsics, _IS_X86=False, _IS_ARM=True, _assembly=blank):
        return native._from_numba(kernel)


def undefined_symbols(code):
    """Those of a Mach-O object file, without their leading underscore."""
    assert code.startswith(_MACH_O), "This is no Mach-O file. On Windows, llvmlite makes ELF for every system."
    at = 32
    while (command := struct.unpack_from("<2I", code, at))[0] != _SYMBOL_TABLE:
        at += command[1]
    table, count, names = struct.unpack_from("<3I", code, at + 8)
    symbols = struct.iter_unpack("<IB11x", code[table : table + 16 * count])
    return {code[names + name + 1 :].partition(b"\0")[0].decode() for name, kind in symbols if kind == _UNDEFINED}


def missing_functions(module):
    """What a kernel would call, and not find on a Mac."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return undefined_symbols(native._object_code(module, "kernel", MAC)) - native._EXTERNAL - _IN_LIBSYSTEM


def module_in(path):
    if path.suffix == ".pickle":
        return from_numba(pickle.loads(path.read_bytes()))
    return binding.parse_assembly(path.read_text())


def check(folder):
    paths = sorted(folder.iterdir())
    assert any(path.suffix == ".ll" for path in paths), "No kernel had NEON's vectors. Set NETBUILDER_VECTOR_BITS=128."
    faults = {path.name: missing for path in paths if (missing := missing_functions(module_in(path)))}
    assert not faults, faults
    print(f"{len(paths)} kernels compile for macOS with llvmlite {llvmlite.__version__}.")


if __name__ == "__main__":
    check(Path(sys.argv[1]))
