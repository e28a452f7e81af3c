"""Which optimizer a parameter gets."""

import asyncio
import contextlib
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from netbuilder import ModelHelper, NetBuilderError, NetBuilderWarning, UseOptimizer, UseRegularizer, brew
from netbuilder.modeling.initializers import Initializer
from netbuilder.modifier_context import ModifierContext, UseModifierBase
from netbuilder.optimizer import SgdOptimizer
from netbuilder.optimizer_context import DEFAULT_OPTIM, OptimizerContext
from netbuilder.regularizer import L2Norm

pytestmark = pytest.mark.filterwarnings("error")

A, B, C = SgdOptimizer(1), SgdOptimizer(2), SgdOptimizer(3)


def chosen(*tags):
    model = ModelHelper()
    return model.get_param_info(model.create_param("p", [1], Initializer("ConstantFill"), tags)).optimizer


def test_inner_keys_win_and_tags_beat_default():
    with UseOptimizer({"WEIGHT": A, "BIAS": A}):
        with UseOptimizer({"BIAS": B, DEFAULT_OPTIM: C}):
            assert [chosen("WEIGHT"), chosen("BIAS"), chosen("OTHER"), chosen()] == [A, B, C, C]
        assert [chosen("BIAS"), chosen()] == [A, None]
    assert chosen("WEIGHT") is None


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.dictionaries(st.sampled_from(["DEFAULT", "WEIGHT", "BIAS", "NORM"]), st.sampled_from([A, B, C]))),
    st.sampled_from([("WEIGHT",), ("BIAS",), ("NORM", "WEIGHT"), ("NORM", "BIAS"), ()]),
)
def test_any_nesting_follows_the_rules(blocks, tags):
    by_precedence = (block[key] for key in (*tags, "DEFAULT") for block in reversed(blocks) if key in block)
    with contextlib.ExitStack() as stack:
        for block in blocks:
            stack.enter_context(UseOptimizer(block, warn_unused=False))
        assert chosen(*tags) is next(by_precedence, None)


def test_helpers_tag_normalizations_and_tables():
    model = ModelHelper()
    with UseOptimizer({"NORM": A, "EMBEDDING": B}), UseOptimizer({"WEIGHT": C, "BIAS": C}):
        brew.spatial_bn(model, "x", "bn", 2, is_test=False)
        brew.layer_norm(model, "x", "ln", 2)
        brew.instance_norm(model, "x", "in", 2)
        brew.spatial_gn(model, "x", "gn", 2, group=1)
        brew.embedding(model, "ids", "table", 5, 2)
        brew.fc(model, "x", "fc", 2, 2)
    assert [info.optimizer for info in model.parameter_infos().values()] == [A] * 8 + [B, C, C, None, None]


@pytest.mark.parametrize("tags", [("WEIGHT", "HEAD"), ("NORM", "EMBEDDING"), ("WEIGHT", "BIAS"), ("NORM", "HEAD")])
def test_two_other_matching_tags_are_an_error(tags):
    with (
        pytest.raises(NetBuilderError, match=f"'p' matches .*{tags[0]} .*{tags[1]} "),
        UseOptimizer(dict.fromkeys(tags, A)),
    ):
        chosen(*tags)


def test_a_key_that_is_no_tag_names_an_optimizer():
    with UseOptimizer({"head": A}):
        context = OptimizerContext.current()
        assert context.has_optimizer("head") and context.get_optimizer("head") is A
        assert not context.has_optimizer(DEFAULT_OPTIM) and chosen("WEIGHT") is None
        with pytest.raises(AssertionError, match="Did you mean 'head'"):
            context.get_optimizer("heads")


def test_a_key_that_nothing_matched_warns():
    with pytest.warns(NetBuilderWarning, match="'WEIGHTS'.*Did you mean 'WEIGHT'") as caught:  # noqa: SIM117
        with UseOptimizer({"WEIGHTS": A, "BIAS": B, "DEFAULT": C}):
            brew.fc(ModelHelper(), "x", "fc", 2, 2)
    assert [warning.filename for warning in caught] == [__file__]


def test_a_block_without_parameters_warns():
    with pytest.warns(NetBuilderWarning, match="No parameter was created"), UseOptimizer(A):
        brew.relu(ModelHelper(), "x", "y")


def test_a_shared_parameter_keeps_its_first_optimizer():
    model = ModelHelper()
    for optimizer in (A, B):
        with UseOptimizer({"WEIGHT": optimizer}):
            brew.fc(model, "x", "fc", 2, 2)
    assert model.get_param_info("fc_w").optimizer is A


def test_pushing_and_popping_by_hand():
    context = OptimizerContext.current()
    context.push_optimizers({"DEFAULT": A})
    context.push_modifiers({"DEFAULT": B})
    assert chosen() is B
    context.pop_optimizers()
    assert chosen() is A
    with OptimizerContext():
        assert chosen() is None
    context.pop_modifiers()
    with pytest.raises(NetBuilderError, match="none to pop"):
        context.pop_optimizers()


def test_an_exception_unwinds_the_stack():
    with UseOptimizer(A):
        with pytest.raises(KeyError), UseOptimizer({"WEIGHT": B}):
            OptimizerContext.current().push_optimizers(C)
            raise KeyError
        assert chosen("WEIGHT") is A


def test_one_block_may_be_entered_again_and_inside_itself():
    block = UseOptimizer(A)
    with block, UseOptimizer(B):
        with block:
            assert chosen() is A
        assert chosen() is B
    assert chosen() is None


def test_each_thread_has_its_own_stack():
    barrier, seen = threading.Barrier(2), {}

    def build(optimizer):
        with UseOptimizer({"WEIGHT": optimizer}):
            barrier.wait()
            seen[optimizer] = chosen("WEIGHT"), chosen()
            barrier.wait()

    with UseOptimizer(C, warn_unused=False):
        threads = [threading.Thread(target=build, args=(optimizer,)) for optimizer in (A, B)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert seen == {A: (A, None), B: (B, None)}


def test_each_task_has_its_own_stack():
    async def build(optimizer):
        with UseOptimizer(optimizer):
            await asyncio.sleep(0)
            return chosen()

    async def both():
        return await asyncio.gather(build(A), build(B))

    assert asyncio.run(both()) == [A, B]


def test_kinds_stack_apart():
    with UseOptimizer(A), UseRegularizer(L2Norm(0.1)):
        assert chosen() is A


@pytest.mark.parametrize("entry", [SgdOptimizer, "adam", {"WEIGHT": None}, {0: A}, [A]])
def test_what_is_no_optimizer_is_refused(entry):
    with pytest.raises(NetBuilderError):
        UseOptimizer(entry)


def test_a_new_kind_can_put_operators_around_layers():
    class Scaling(ModifierContext):
        def before_layer(self, model, layer):
            layer.inputs[1] = model.net.Scale(layer.inputs[1], "scaled", scale=self.get_modifier("DEFAULT"))

        def after_layer(self, model, layer):
            layer.outputs[0] = model.net.Abs(layer.outputs[0], "abs")

    class UseScaling(UseModifierBase):
        context_class = Scaling

    model = ModelHelper()
    with UseScaling(2.0):
        assert brew.fc(model, "x", "fc", 2, 2) == "abs"
    assert [list(op.input) for op in model.Proto().op] == [["fc_w"], ["x", "scaled", "fc_b"], ["fc"]]
