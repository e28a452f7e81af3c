"""From a kernel's recipe to its address in this process: through the cache, or numba and LLVM."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import importlib
import importlib.util
import os
import pkgutil
import re
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llvmlite

from netbuilder import kernels
from netbuilder.errors import CompileError
from netbuilder.kernels.builder import ENTRY, Builder, Kernel
from netbuilder.kernels.functions import LIBM
from netbuilder.kernels.jitted import Jitted
from netbuilder.kernels.target import Target, current_target
from netbuilder.runtime import cache

_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 4)
# Object code loads without complaint when a symbol is missing, and crashes on the call: allow only these.
_EXTERNAL = {name + suffix for name in LIBM for suffix in ("", "f")}
# For Apple's systems, LLVM turns a loop that fills into a call of this. A kernel brings its own, and so needs no more.
_MEMSET_PATTERN = """
define void @memset_pattern16(ptr %to, ptr %pattern, i64 %bytes) nounwind {
entry:
  %block = load <16 x i8>, ptr %pattern, align 1
  br label %ask
ask:
  %at = phi ptr [%to, %entry], [%next, %fill]
  %left = phi i64 [%bytes, %entry], [%less, %fill]
  %fits = icmp uge i64 %left, 16
  br i1 %fits, label %fill, label %rest
fill:
  store <16 x i8> %block, ptr %at, align 1
  %next = getelementptr i8, ptr %at, i64 16
  %less = sub i64 %left, 16
  br label %ask
rest:
  call void @llvm.memcpy.inline.p0.p0.i64(ptr %at, ptr %pattern, i64 %left, i1 false)
  ret void
}
declare void @llvm.memcpy.inline.p0.p0.i64(ptr, ptr, i64, i1)
"""
_SHARED_BY_JITTED = ("netbuilder.kernels.intrinsics", "netbuilder.runtime.layout")
_PATIENCE_SECONDS = 1.0

_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # A child must not inherit LLVM or numba in the middle of a compilation.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@dataclass(frozen=True)
class Native:
    """A kernel in executable memory, where it stays until the process ends."""

    address: int
    arguments: tuple[str, ...]

    @functools.cached_property
    def function(self) -> Any:
        """Callable from Python, without the interpreter's lock."""
        return _SIGNATURE(self.address)


class Statistics:
    """What this process has compiled."""

    kernels = 0
    seconds = 0.0
    has_told_user = False


_loaded: dict[tuple[Kernel | Jitted, Target], Native] = {}
_by_key: dict[str, Native] = {}
_Source = tuple[Any, Sequence[str]]  # An LLVM module, and the names of its arguments.


def load(kernel: Kernel | Jitted, target: Target | None = None) -> Native:
    target = target or current_target()
    if (native := _loaded.get((kernel, target))) is not None:
        return native
    with _lock:
        if isinstance(kernel, Jitted):
            recipe = f"{kernel}{_digest_of(kernel.module, *_SHARED_BY_JITTED)}"
            native = _native(recipe, target, lambda: (_from_numba(kernel), kernel.arguments), is_slow=True)
        else:  # Writing the code only to find its key would take a tenth of a warm start.
            recipe = f"{kernel}{target}{_digest_of(type(kernel).__module__, *_kernel_modules())}"
            native = _native(recipe, target, lambda: _written(kernel, target))
        _loaded[kernel, target] = native
    return native


def _written(kernel: Kernel, target: Target) -> _Source:
    kernel.write(builder := Builder(target))
    return _llvm().parse_assembly(builder.module()), builder.arguments


@functools.cache
def _kernel_modules() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(kernels.__path__, f"{kernels.__name__}.")]


def _digest_of(*modules: str) -> str:
    return "".join(map(_digest, modules))


@functools.cache
def _digest(module: str) -> str:
    spec = importlib.util.find_spec(module)
    return hashlib.sha256(Path(spec.origin).read_bytes()).hexdigest() if spec and spec.origin else ""


def _native(recipe: str, target: Target, make_source: Callable[[], _Source], is_slow: bool = False) -> Native:
    """The key covers all that decides the code, so a change of CPU, version or source never finds a stale file."""
    identity = (recipe, _digest(__name__), target.triple, target.cpu, target.features, llvmlite.__version__)
    key = hashlib.sha256("\n".join(identity).encode()).hexdigest()[:32]
    if key not in _by_key:
        symbol = f"netbuilder_{key}"
        if (stored := cache.read(key)) is None:
            if (is_slow or Statistics.seconds > _PATIENCE_SECONDS) and not Statistics.has_told_user:
                Statistics.has_told_user = True
                print("netbuilder: compiling kernels for this CPU; later runs will reuse them", file=sys.stderr)
            started = time.perf_counter()
            module, arguments = make_source()
            stored = f"{' '.join(arguments)}\n".encode() + _object_code(module, symbol, target)
            Statistics.kernels += 1
            Statistics.seconds += time.perf_counter() - started
            cache.write(key, stored)
        names, _, code = stored.partition(b"\n")
        engine = _engine()
        engine.add_object_file(_llvm().ObjectFileRef.from_data(code))
        engine.finalize_object()
        _by_key[key] = Native(engine.get_function_address(symbol), tuple(names.decode().split()))
    return _by_key[key]


@functools.cache
def _llvm() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    return binding


def _new_machine(target: Target) -> Any:
    return (
        _llvm()
        .Target.from_triple(target.triple)
        .create_target_machine(target.cpu, target.features, opt=2, codemodel="jitdefault", jit=True)
    )


_machine = functools.cache(_new_machine)


@functools.cache
def _engine() -> Any:
    if sys.platform == "win32":  # LLVM would find the old msvcrt.dll first. Python and NumPy compute with this one.
        library = ctypes.CDLL("ucrtbase")
        for name in _EXTERNAL:
            _llvm().add_symbol(name, ctypes.cast(library[name], ctypes.c_void_p).value)
    engine = _llvm().create_mcjit_compiler(_llvm().parse_assembly(""), _new_machine(current_target()))
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))  # A daemon thread may still run its code at exit.
    return engine


def _from_numba(kernel: Jitted) -> Any:
    import numba

    llvm = _llvm()  # Before numba compiles: our intrinsics need the assembly parser.
    make = getattr(importlib.import_module(kernel.module), kernel.function)
    signature = numba.int64(*[numba.int64] * 4)
    compiled = numba.cfunc(signature, error_model="numpy")(make(*(dtype.type for dtype in kernel.types)))
    module = llvm.parse_assembly(re.sub(r"(?m)^@llvm\.(compiler\.)?used.*$", "", compiled.inspect_llvm()))
    for value in (*module.functions, *module.global_variables):
        if value.name == compiled.native_name:
            value.name = ENTRY
        elif not value.is_declaration:
            value.linkage = "internal"
    return module


def _object_code(module: Any, symbol: str, target: Target) -> bytes:
    machine = _machine(target)
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.get_function(ENTRY).name = symbol
    module.verify()
    options = _llvm().create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False  # Done by hand.
    passes = _llvm().create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    if any(function.name == "memset_pattern16" for function in module.functions):
        module.link_in(_llvm().parse_assembly(f'target triple = "{target.triple}"{_MEMSET_PATTERN}'))
        module.get_function("memset_pattern16").linkage = "internal"
    needed = {value.name for value in (*module.functions, *module.global_variables) if value.is_declaration}
    if unknown := sorted(name for name in needed - _EXTERNAL if not name.startswith("llvm.")):
        raise CompileError(
            f"A kernel needs {', '.join(unknown)}, which cached code cannot call. "
            "Please report this; NETBUILDER_ENGINE=reference runs without kernels."
        )
    return machine.emit_object(module)
