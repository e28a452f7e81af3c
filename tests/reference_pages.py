"""Writes docs/reference.md from the docstrings, and the tables of docs/names.md: python -m tests.reference_pages"""

from __future__ import annotations

import importlib
import inspect
import re
import textwrap
import typing
from pathlib import Path

from netbuilder.ops.counterparts import COUNTERPARTS

DOCS = Path(__file__).parents[1] / "docs"
MARK = "<!-- What follows is written by: python -m tests.reference_pages -->\n"
MODULES = {
    "netbuilder": ["ModelHelper", "Trainer", "UseOptimizer", "UseRegularizer", "UseOverrider", "load"],
    "netbuilder.core": ["BlobReference"],
    **dict.fromkeys(f"netbuilder.{name}" for name in ("brew", "graph", "optimizer", "training", "data")),
    **dict.fromkeys(f"netbuilder.{name}" for name in ("compression", "interop")),
}
WITH_METHODS = {"ModelHelper", "Trainer", "BlobReference", "Callback", "Param", "Stream", "TableEncoding"}


def public_objects():
    """The module, name and value of each function and class, under the first module that offers it."""
    seen = set()
    for path, names in MODULES.items():
        module = importlib.import_module(path)
        for name in sorted(names or module.__all__, key=str.lower):
            value = getattr(module, name)
            is_class = inspect.isclass(value) and not typing.get_origin(value)  # Python 3.10 takes an alias for one.
            if (is_class or inspect.isroutine(value)) and value not in seen:
                seen.add(value)
                yield path, name, value


def own_doc(value):
    return inspect.cleandoc(value.__doc__ or "")


def signature_of(value):
    """Without annotations, which would double its length."""
    if isinstance(value, property) or (inspect.isclass(value) and issubclass(value, BaseException)):
        return ""
    given = inspect.signature(
        value.__init__ if inspect.isclass(value) and inspect.isfunction(value.__init__) else value
    )
    plain = [each.replace(annotation=each.empty) for each in given.parameters.values() if each.name != "self"]
    return re.sub(r"<class '([\w.]+)'>", r"\1", re.sub(r"<[^<>]* at 0x\w+>", "...", str(inspect.Signature(plain))))


def as_markdown(doc):
    """Lists of arguments become bullets. An indented example is a block of code as it stands."""

    def bullets(match):
        entries = re.split(r"\n(?=\S)", textwrap.dedent(match[2]).strip())
        lines = ["- `{}`:{}".format(*" ".join(entry.split()).split(":", 1)) for entry in entries]
        return ("" if match[1] == "Args" else f"{match[1]}:\n\n") + "\n".join(lines) + "\n"

    doc = re.sub(r"^(Args|Attributes):\n((?: .*\n?)+)", bullets, doc, flags=re.MULTILINE).replace("::\n", ":\n")
    return re.sub(r"^(- .*\n\n)(    )", r"\1For example:\n\n\2", doc, flags=re.MULTILINE).strip()


def entry(level, name, value):
    call = f"`{name}{signature}`\n\n" if (signature := signature_of(value)) else ""
    return f"{level} {name}\n\n{call}{as_markdown(own_doc(value))}\n"


def entries_of(name, value):
    yield entry("###", name, value)
    for key, member in inspect.getmembers(value) if name in WITH_METHODS else ():
        if not key.startswith("_") and (inspect.isroutine(member) or isinstance(member, property)) and member.__doc__:
            yield entry("####", f"{name}.{key}", member)


def reference():
    parts = {path: [f"## {path}\n"] for path in MODULES}
    for path, name, value in public_objects():
        parts[path] += entries_of(name, value)
    contents = ", ".join(f"[{path}](#{path.replace('.', '')})" for path in MODULES)
    return "\n".join([contents + "\n", *(part for each in parts.values() for part in each)])


def names():
    def cell(words):
        return ", ".join(f"`{word}`" for word in words)

    parts = []
    for topic, rows in COUNTERPARTS.items():
        parts.append(f"## {topic}\n\n| PyTorch or Keras | Here | The operator |\n|---|---|---|")
        for theirs, ours in rows.items():
            columns = [[each for each in ours.split() if ("." in each) == is_python] for is_python in (True, False)]
            parts.append(f"| {' | '.join(map(cell, [theirs.split(), *columns]))} |")
        parts.append("")
    return "\n".join(parts)


def current_pages():
    """Each page with its text: what was written by hand, and then the generated part."""
    generated = {DOCS / "reference.md": reference(), DOCS / "names.md": names()}
    return {
        page: page.read_text(encoding="utf-8").partition(MARK)[0] + MARK + "\n" + text
        for page, text in generated.items()
    }


if __name__ == "__main__":
    for page, text in current_pages().items():
        page.write_text(text, encoding="utf-8")
