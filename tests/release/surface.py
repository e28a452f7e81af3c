"""Describes what programs may rely on: names, signatures, operators and flags.

At a release, `python -m tests.release.surface` writes the description that later commits are held to.
"""

import importlib
import inspect
import json
import pkgutil
from pathlib import Path

import netbuilder
from netbuilder import cli
from netbuilder.ops import registry

RELEASED = Path(__file__).with_name("surface.json")
_INTERNAL = {"__main__", "atomic", "compiler", "execution", "kernels", "limits", "runtime", "predictor.net_files"}
_INTERNAL |= {"modeling.backward", "modeling.net_parts", "modeling.notebook", "modeling.summary"}
_OPEN_PACKAGES = ("modeling", "models", "predictor")  # Caffe2's scripts import their modules by name.
_OTHER_MODULES = ("proto.caffe2_pb2", "proto.metanet_pb2", "training.callbacks")


def public_modules():
    names = [x.name for x in pkgutil.iter_modules(netbuilder.__path__)]
    for package in _OPEN_PACKAGES:
        names += [f"{package}.{x.name}" for x in pkgutil.iter_modules(Path(netbuilder.__path__[0]).glob(package))]
    return ["netbuilder", *(f"netbuilder.{name}" for name in (*names, *_OTHER_MODULES) if name not in _INTERNAL)]


def parameters_of(function):
    """As in a signature, without annotations. A default that is no plain value is shown as `...`."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    marks = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    shown = []
    for each in parameters:
        if each.kind is each.KEYWORD_ONLY and not any(text.startswith("*") for text in shown):
            shown.append("*")
        is_plain = type(each.default) in (bool, int, float, str, type(None))
        default = "" if each.default is each.empty else f"={each.default!r}" if is_plain else "=..."
        shown.append(marks.get(each.kind, "") + each.name + default)
    return shown


def operator_parameters(name):
    schema = registry.lookup(name)
    arguments = [x for x in parameters_of(schema.body) if x != "op"]
    return arguments[arguments.index("*") + 1 :] if "*" in arguments else []


def flags_of(name):
    command = cli._group.get_command(None, name)
    return sorted(flag for each in command.params for flag in (*each.opts, *each.secondary_opts) if flag[0] == "-")


def _is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith("netbuilder")


def _exported(module):
    if hasattr(module, "__all__"):
        return module.__all__
    home = module.__name__
    return [
        name
        for name, value in vars(module).items()
        if name[0] != "_"
        and name != "TYPE_CHECKING"
        and ((getattr(value, "__module__", None) or "").startswith(home) or name.isupper())
    ]


def describe():
    names = {}
    for module in map(importlib.import_module, public_modules()):
        for name in _exported(module):
            value, path = getattr(module, name), f"{module.__name__}:{name}"
            names[path] = parameters_of(value) if callable(value) and _is_ours(value) else None
            for base in value.__mro__ if inspect.isclass(value) else ():
                for member in (x for x in vars(base) if x[0] != "_" and _is_ours(base)):
                    is_method = inspect.isfunction(getattr(vars(base)[member], "__func__", vars(base)[member]))
                    names[f"{path}.{member}"] = parameters_of(getattr(value, member)) if is_method else None
    return {
        "names": names,
        "operators": {name: operator_parameters(name) for name in registry.operator_names()},
        "flags": {name: flags_of(name) for name in cli._group.list_commands(None)},
    }


if __name__ == "__main__":
    parts = [
        f'"{part}": {{\n' + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in sorted(entries.items())) + "\n}"
        for part, entries in describe().items()
    ]
    RELEASED.write_text("{\n" + ",\n".join(parts) + "\n}\n", encoding="utf-8")
