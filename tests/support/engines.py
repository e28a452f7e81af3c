"""Running one graph on both engines, with guard bytes around everything that the kernels touch."""

import contextlib
from unittest import mock

import numpy as np

from netbuilder import graph as g
from netbuilder.compiler import Memory, arena, compile_plan, executable, memory, program, resizable
from netbuilder.graph.views import inverse

GUARD_BYTES = 256
GUARD = 0xFF  # A NaN, so that reading a guard or an unwritten temporary shows in the result too.


def placeholders(feeds):
    return [g.placeholder(name, array.shape, array.dtype) for name, array in feeds.items()]


@contextlib.contextmanager
def guarded(exactly=False):
    """Give every buffer space of its own between guards, check the guards afterwards, and split even small rows.

    With `exactly`, plans of free sizes get no more room than each size needs.
    """
    guards, layouts = [], []

    def allocate(shape, dtype, order=None):
        order = range(len(shape)) if order is None else order
        nbytes = int(np.prod(shape)) * dtype.itemsize
        raw = np.full(nbytes + 2 * GUARD_BYTES, GUARD, np.uint8)
        guards.extend([raw[:GUARD_BYTES], raw[GUARD_BYTES + nbytes :]])
        return raw[GUARD_BYTES:][:nbytes].view(dtype).reshape([shape[a] for a in order]).transpose(inverse(order))

    def pack(spans, room=None):
        needs = [(room or {}).get(buffer, buffer.nbytes) for buffer in spans]
        starts = np.cumsum([0, *(need + -need % 64 + GUARD_BYTES for need in needs)]).tolist()
        layouts.append([start + need for start, need in zip(starts, needs, strict=False)])
        return dict(zip(spans, starts, strict=False)), starts[-1]

    def with_guards(space, ends):
        guards.extend(space[end:][:GUARD_BYTES] for end in ends)
        return space

    def arena_for(_, user, nbytes):
        unshared = memory.Arena()
        unshared.fit(user, nbytes)
        with_guards(unshared.space, layouts[-1])
        return unshared

    with (
        mock.patch.object(memory, "allocate", allocate),
        mock.patch.object(arena, "pack", pack),
        mock.patch.object(executable, "allocate", lambda *given: with_guards(allocate(*given), layouts[-1])),
        mock.patch.object(Memory, "arena_for", arena_for),
        mock.patch.object(program, "_CYCLES_PER_SHARE", 1),
        mock.patch.object(resizable, "_has_room", np.array_equal) if exactly else contextlib.nullcontext(),
    ):
        yield
    assert all((guard == GUARD).all() for guard in guards), "a kernel wrote outside its buffer"


def run(results, feeds, engine="jit", threads=1, steps=1, steady=()):
    """The named results after `steps` steps."""
    state = Memory()
    for name, array in feeds.items():
        state.put(name, array)
    compile_plan(results, state, threads, steady, engine).run(steps)
    return {name: state[name].copy() for name in results}


def executable_of(results, feeds):
    state = Memory()
    for name, array in feeds.items():
        state.put(name, array)
    return compile_plan(results, state, threads=1, engine="jit").prepare()


def rows_of(results, feeds):
    return executable_of(results, feeds).tape.rows


def kernels_of(results, feeds):
    return [type(row.call.kernel).__name__ for row in rows_of(results, feeds)]


def assert_same_bits(results, feeds, threads):
    with guarded():
        first, *others = (run(results, feeds, threads=count) for count in threads)
    assert all(other[name].tobytes() == first[name].tobytes() for other in others for name in results)


def assert_engines_agree(results, feeds, threads=(1, 3), steps=1, tolerance=2e-5):
    """`results` is a mapping or a list of tensors. Errors count relative to the largest finite value of a result."""
    if not isinstance(results, dict):
        results = {f"result{i}": x for i, x in enumerate(results)}
    expected = run(results, feeds, "reference", steps=steps)
    outcomes = [run(results, feeds, steps=steps)]
    for count in threads:
        with guarded():
            outcomes.append(run(results, feeds, threads=count, steps=steps))
    for outcome in outcomes:
        for name, want in expected.items():
            got = outcome[name]
            assert (got.shape, got.dtype) == (want.shape, want.dtype), name
            if want.dtype.kind == "f":
                scale = float(np.abs(want[np.isfinite(want)]).max(initial=1e-3))
                np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale, err_msg=name)
            else:
                np.testing.assert_array_equal(got, want, err_msg=name)
