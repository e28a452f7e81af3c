import numpy as np
import pytest

from netbuilder import graph as g
from netbuilder.graph.elementwise import FUNCTIONS
from tests.support.engines import assert_engines_agree, placeholders, run

BINARY = ["add", "subtract", "multiply", "divide", "fmod", "pow", "maximum", "minimum", "less", "less_equal", "equal"]
BINARY += ["not_equal", "bitwise_and", "bitwise_or", "bitwise_xor"]
UNARY = sorted(set(FUNCTIONS) - {*BINARY, "where", "mix", "draw"})
EDGES = [
    0.0,
    -0.0,
    0.5,
    1.5,
    2.5,
    1,
    -1,
    1e-8,
    1e-6,
    -1e-6,
    87,
    -87,
    89,
    -104,
    1e8,
    -1e8,
    3e38,
    np.inf,
    -np.inf,
    np.nan,
]
TYPES = ["bool", "uint8", "int8", "int16", "uint16", "int32", "uint32", "int64", "float16", "float32", "float64"]


def samples(dtype, count=300):
    rng = np.random.default_rng(0)
    if np.dtype(dtype).kind == "f":
        with np.errstate(over="ignore"):
            return np.r_[EDGES, rng.standard_normal(count) * 10 ** rng.uniform(-4, 1.5, count)].astype(dtype)
    if dtype == "bool":
        return rng.random(count) < 0.5
    limits = np.iinfo(dtype)
    return np.r_[np.array([limits.min, limits.max, 0, 1], dtype), rng.integers(-9, 10, count).astype(dtype)]


def assert_close(results, feeds):
    got, want = run(results, feeds), run(results, feeds, "reference")
    for name, x in results.items():
        if x.dtype.kind == "f":
            rtol = {2: 1e-3, 4: 1e-6, 8: 1e-14}[x.dtype.itemsize]
            np.testing.assert_allclose(got[name], want[name], rtol=rtol, atol=2e-38, err_msg=name)
        else:
            np.testing.assert_array_equal(got[name], want[name], err_msg=name)


def all_functions(dtype):
    values = samples(dtype)
    some = values[:24]
    feeds = {"x": values, "a": np.repeat(some, len(some)), "b": np.tile(some, len(some))}
    x, a, b = placeholders(feeds)
    names = [name for name in UNARY + BINARY if x.dtype.kind in FUNCTIONS[name].kinds]
    return {name: FUNCTIONS[name](*([a, b] if name in BINARY else [x])) for name in names}, feeds


def test_float32_functions_are_accurate_at_every_width(vector_width):
    assert_close(*all_functions("float32"))


@pytest.mark.parametrize("dtype", ["float64", "int32", "int64", "uint8", "bool"])
def test_functions_of_other_types(dtype):
    assert_close(*all_functions(dtype))


def test_functions_on_a_cpu_without_extensions(monkeypatch):
    monkeypatch.setenv("NUMBA_CPU_NAME", "generic")
    assert_close(*all_functions("float32"))


@pytest.mark.parametrize("dtype", TYPES)
def test_casts(dtype):
    feeds = {"x": samples(dtype)}
    (x,) = placeholders(feeds)
    assert_close({target: x.astype(target) for target in TYPES}, feeds)


def test_every_float16_survives_a_round_trip():
    feeds = {"x": np.arange(2**16, dtype=np.uint16).view(np.float16)}
    (x,) = placeholders(feeds)
    got = run({"wide": x.astype(np.float32), "back": (x.astype(np.float32) * 1.0004).astype(np.float16)}, feeds)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(got["wide"], feeds["x"].astype(np.float32))
        np.testing.assert_array_equal(got["back"], (got["wide"] * np.float32(1.0004)).astype(np.float16))


def test_the_values_that_fast_approximations_get_wrong():
    feeds = {"x": np.array([1e-6, 1e-8, -np.inf, np.nan], np.float32)}
    (x,) = placeholders(feeds)
    got = run(
        {"tanh": g.tanh(x), "exp": g.exp(x), "relu": g.relu(x), "dx": g.gradients([g.relu(x)], None, [x])[0]}, feeds
    )
    np.testing.assert_allclose(got["tanh"][:2], [1e-6, 1e-8], rtol=2e-7)
    assert got["exp"][2] == 0
    assert np.isnan(got["relu"][3])
    assert np.isnan(got["dx"][3])


def test_random_numbers_are_the_same_bits_on_both_engines(vector_width):
    feeds = {"step": np.array(7)}
    key = g.random_key(3, *placeholders(feeds))
    assert_engines_agree([g.uniform((5, 37), key, offset=11), key], feeds, tolerance=0)


@pytest.mark.parametrize("name", ["tanh", "erf"])
def test_saturating_functions_are_accurate_and_end_at_exactly_one(vector_width, name):
    feeds = {"x": np.r_[np.linspace(-12, 12, 40_001), np.geomspace(1e-37, 3e38, 2000)].astype(np.float32)}
    results = {"y": FUNCTIONS[name](*placeholders(feeds))}
    assert_close(results, feeds)
    size = np.abs(run(results, feeds)["y"])
    assert size.max() == 1
    assert (size[np.abs(feeds["x"]) >= 10] == 1).all()


def test_square_roots_are_accurate_everywhere_and_exact_for_squares():
    feeds = {"x": np.r_[np.arange(4096) ** 2, np.geomspace(2e-38, 3e38, 5000)].astype(np.float32)}
    got = run({"y": g.sqrt(*placeholders(feeds))}, feeds)["y"]
    np.testing.assert_array_equal(got[:4096], np.arange(4096))
    np.testing.assert_allclose(got, np.sqrt(feeds["x"]), rtol=1.2e-7)
