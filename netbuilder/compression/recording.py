"""Records chains of overriders, and their state, in a model."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from netbuilder import core
from netbuilder.compression.links import CHANNEL_MASK, OVERRIDE
from netbuilder.compression.overrider import Overrider, all_settings, all_slots, to_plain
from netbuilder.compression.pruners import FilterPruner, SlimmingPruner
from netbuilder.compression.site import Site, Slot
from netbuilder.core import BlobReference
from netbuilder.modeling.initializers import ExternalInitializer, Initializer
from netbuilder.modeling.parameter_info import ParameterInfo, ParameterTags

if TYPE_CHECKING:
    from netbuilder.model_helper import ModelHelper

Chain = tuple[Overrider, ...]


@dataclass(frozen=True)
class Recordable:
    """A link whose state exists, and whose operator can be recorded in any net."""

    overrider: Overrider
    stem: str
    state: tuple[str, ...]
    arguments: dict[str, Any]

    def record(self, model: ModelHelper, x: BlobReference, y: BlobReference | None = None) -> BlobReference:
        """Record the operator. A gradient has no penalty."""
        outputs = [BlobReference(self.stem, model.net) if y is None else y]
        if self.overrider.has_penalty and self.arguments["kind"] != "gradient":
            outputs.append(BlobReference(self.stem + "_penalty", model.net))
        getattr(model.net, OVERRIDE)([x, *map(BlobReference, self.state)], outputs, **self.arguments)
        for penalty in outputs[1:]:
            model.add_penalty(penalty)
        return BlobReference(str(outputs[0]), model.net)


def prepare(
    model: ModelHelper,
    chain: Chain,
    site: Site[Any],
    shape: Sequence[int] = (),
    served: ParameterInfo | None = None,
    gamma: BlobReference | None = None,
) -> list[Recordable]:
    """Create the state of a chain, as parameters named `<tensor>_<overrider>_<slot>`."""
    links, seen = [], Counter[str]()
    for overrider in chain:
        label = type(overrider).__name__
        seen[label] += 1
        label += str(seen[label]) if seen[label] > 1 else ""
        words = label.replace(type(overrider).__name__, overrider.stem) if overrider.stem else label
        stem = f"{site.name}_{re.sub(r'(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])', '_', words).lower()}"
        settings, slots = all_settings(overrider), all_slots(overrider, tuple(shape), site)
        values = Initializer("GivenTensorFill", values=list(settings.values()))
        vector = _create(model, stem + "_settings", Slot((len(settings),)), values, served)
        state = {
            name: _create(model, f"{stem}_{name.replace('.', '_')}", slot, None, served) for name, slot in slots.items()
        }
        trained = [place for place, slot in enumerate(slots.values(), 2) if slot.trained]
        if isinstance(overrider, SlimmingPruner) and gamma is not None:
            trained.append(2 + len(state))
            state["gamma"] = gamma
        arguments = {
            "overrider": json.dumps(to_plain(overrider), separators=(",", ":")),
            "link": f"{site.name}/{label}",
            "kind": site.kind,
            "axis": site.axis,
            "settings": list(settings),
            **({"slots": list(state)} if state else {}),
            **({"trained": trained} if trained else {}),
        }
        links.append(Recordable(overrider, stem, tuple(map(str, (vector, *state.values()))), arguments))
    return links


def _create(
    model: ModelHelper, name: str, slot: Slot, start: Initializer | None, served: ParameterInfo | None
) -> BlobReference:
    tags: Sequence[str] = [ParameterTags.COMPUTED_PARAM]
    if slot.trained and slot.tag:
        tags, served = [slot.tag], None
    elif slot.trained:
        # A scale is no matrix for Muon, and should not decay: it goes with the biases.
        tags = served.tags if served and len(slot.shape) > 1 else [ParameterTags.BIAS]
    if slot.spread:
        start = Initializer("UniformFill", min=slot.fill - slot.spread, max=slot.fill + slot.spread)
    start = start or Initializer("ConstantFill", value=float(slot.fill))
    blob = model.create_param(
        BlobReference(name), list(slot.shape), start if model.init_params else ExternalInitializer(), list(tags)
    )
    info = model.get_param_info(blob)
    if slot.trained and served and info and (served.is_frozen or info.optimizer is None):
        info.optimizer, info.choice = served.optimizer, served.choice
    return blob


def filter_pruners(links: Sequence[Recordable]) -> list[Recordable]:
    return [link for link in links if isinstance(link.overrider, FilterPruner)]


def follow_masks(model: ModelHelper, x: BlobReference, leaders: Sequence[Recordable], name: str) -> BlobReference:
    """A vector with one element for each filter, masked as those filters are."""
    for leader in leaders:
        settings, mask = map(BlobReference, leader.state)
        x = getattr(model.net, CHANNEL_MASK)([x, mask, settings], BlobReference(name + "_masked", model.net))
    return x


def override_gradient(parameter: BlobReference, links: Sequence[Recordable], model: ModelHelper) -> None:
    """A gradient hook. It sees the sum over all uses of the parameter; a sparse gradient is made dense."""
    gradient = model.param_to_grad.get(parameter)
    if gradient is None:
        return
    with core.role(core.Role.BACKWARD):
        if isinstance(gradient, core.GradientSlice):
            dense = BlobReference(f"{parameter}_grad_dense", model.net)
            gradient = model.net.DensifyGradientSlice([gradient.indices, gradient.values, parameter], dense)
        for link in links:
            gradient = link.record(model, gradient)
    model.param_to_grad[parameter] = gradient
    if info := model.get_param_info(parameter):
        info.grad = gradient
