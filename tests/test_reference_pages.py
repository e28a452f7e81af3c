"""The generated pages of the manual are current, and what they name exists."""

import pytest

import netbuilder
from netbuilder import core, graph, ops
from netbuilder.ops.counterparts import COUNTERPARTS
from tests.reference_pages import current_pages, own_doc, public_objects

pytest.importorskip("onnx")


def test_the_pages_are_current():
    stale = [page.name for page, text in current_pages().items() if page.read_text(encoding="utf-8") != text]
    assert not stale, "Run: python -m tests.reference_pages"


def test_every_public_name_has_a_docstring():
    assert [f"{module}.{name}" for module, name, value in public_objects() if not own_doc(value)] == []


def test_every_counterpart_exists():
    homes = {"brew": netbuilder.brew, "graph": graph, "blob": core.BlobReference, "optimizer": netbuilder.optimizer}
    for name in (name for rows in COUNTERPARTS.values() for ours in rows.values() for name in ours.split()):
        home, _, short = name.rpartition(".")
        assert getattr(homes[home], short) if home else ops.lookup(name)
