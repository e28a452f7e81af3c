"""A program that was written against a release still finds its names, arguments and flags."""

import enum
import inspect
import json
import pkgutil

import pytest

from tests.release import surface

RELEASED = json.loads(surface.RELEASED.read_text(encoding="utf-8"))


def _parsed(parameters):
    """The names that can be passed by position, each name's default (None if it has none), and the stars."""
    star = next((place for place, text in enumerate(parameters) if text[0] == "*"), len(parameters))
    defaults = {text.partition("=")[0]: text.partition("=")[2] or None for text in parameters if text[0] != "*"}
    stars = {text.count("*") for text in parameters if text[0] == "*" and text != "*"}
    return list(defaults)[:star], defaults, stars


def breaks(released, present):
    """The ways in which a call that fitted `released` could fail, or mean something else, with `present`."""
    (old_order, old, old_stars), (new_order, new, new_stars) = _parsed(released), _parsed(present)
    found = [f"{name} is gone" for name in old if name not in new]
    found += [f"{name} is new and required" for name, default in new.items() if name not in old and default is None]
    found += [f"{name} was {x}" for name, x in old.items() if x is not None and new.get(name, x) != x]
    if new_order[: len(old_order)] != old_order:
        found.append(f"the order was {old_order}")
    return found + ["it no longer takes any number of arguments"] * (not old_stars <= new_stars)


@pytest.mark.parametrize(
    ("present", "is_broken"),
    [
        ("a b=1 * c=2", False),
        ("a=None b=1 d=0 * c=2 e=3", False),
        ("a d=0 b=1 * c=2", True),
        ("a b=2 * c=2", True),
        ("a b * c=2", True),
        ("a b=1", True),
        ("a b=1 * c=2 e", True),
        ("a * b=1 c=2", True),
    ],
)
def test_what_counts_as_a_break(present, is_broken):
    assert bool(breaks(["a", "b=1", "*", "c=2"], present.split())) == is_broken


def _resolved(path):
    """A member of a class is not read if it is no method, since only its instances may have a value for it."""
    owner, _, member = path.rpartition(".")
    if ":" in owner and RELEASED["names"][path] is None:
        return inspect.getattr_static(pkgutil.resolve_name(owner), member)
    return pkgutil.resolve_name(path)


def test_every_released_name_takes_the_released_arguments():
    faults = {}
    for path, released in RELEASED["names"].items():
        try:
            value = _resolved(path)
        except (AttributeError, ImportError) as error:
            faults[path] = repr(error)
            continue
        if isinstance(value, enum.EnumMeta):  # Its signature is Python's own, and differs between versions.
            continue
        if released is not None and (found := breaks(released, surface.parameters_of(value))):
            faults[path] = found
    assert faults == {}


def test_every_released_operator_takes_the_released_arguments():
    faults = {
        name: breaks(["*", *released], ["*", *surface.operator_parameters(name)])
        for name, released in RELEASED["operators"].items()
    }
    assert {name: found for name, found in faults.items() if found} == {}


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_every_released_flag_is_there(command):
    assert set(RELEASED["flags"][command]) <= set(surface.flags_of(command))
