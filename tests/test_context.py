"""Users' own contexts, on the stack that ours use."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from netbuilder import NetBuilderError, UseOptimizer, context, optimizer
from netbuilder.modifier_context import ModifierContext, UseModifierBase
from netbuilder.optimizer_context import OptimizerContext


class Brush(context.Managed):
    pass


class WideBrush(Brush):
    pass


def test_the_innermost_instance_is_current_for_its_bases_too():
    with Brush() as outer:
        with pytest.raises(KeyError), WideBrush() as inner:
            assert Brush.current() is WideBrush.current() is inner and Brush.current(outer) is outer
            with ThreadPoolExecutor(1) as pool:
                assert pool.submit(Brush.current, required=False).result() is None
            raise KeyError
        assert (Brush.current(), WideBrush.current(required=False)) == (outer, None)
    assert outer(Brush.current)() is outer
    with pytest.raises(NetBuilderError, match="No Brush is open"):
        Brush.current()
    with pytest.raises(AssertionError, match="Expected a WideBrush"):
        WideBrush.current(outer)


def test_a_default_is_made_once():
    class Canvas(context.DefaultManaged):
        pass

    assert Canvas.current(required=False) is None
    with Brush():
        default = Canvas.current()
    with Canvas():
        assert Canvas.current() is not default
    assert Canvas.current() is default


def test_a_decorated_class_keeps_its_own_hooks():
    seen = []

    @context.define_context(allow_default=True)
    class Palette:
        def __init__(self, colour="grey"):
            self.colour = colour

        def __enter__(self):
            seen.append(Palette.current().colour)

        def __exit__(self, *error):
            seen.append(Palette.current().colour)

    with Palette("red"), Palette("blue") as inner:
        assert Palette.current() is inner
    assert seen == ["grey", "red", "red", "grey"]


def test_a_modifier_written_for_caffe2_shares_the_stack_with_optimizers():
    class TintContext(ModifierContext, context.DefaultManaged):
        pass

    class UseTint(UseModifierBase):
        def _context_class(self):
            return TintContext

    frozen = optimizer.Frozen()
    with UseOptimizer(frozen), Brush(), UseTint("red"):
        assert len(context.stack()) == 3
        assert TintContext.current()._get_modifier("DEFAULT") == "red"
        assert OptimizerContext.current().get_optimizer("DEFAULT") is frozen
    assert context.stack() == ()
