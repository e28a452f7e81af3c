"""Prune, quantize and factor a net while it trains; estimate and search what that saves; export the small net."""

from netbuilder.compression.activations import ActivationQuantizer, DynamicActivationQuantizer
from netbuilder.compression.context import UseOverrider
from netbuilder.compression.estimator import Cost, Estimate, estimate
from netbuilder.compression.exporting import ExportReport, export
from netbuilder.compression.low_rank import LoRA, LowRank
from netbuilder.compression.overrider import OVERRIDERS, Overrider, setting
from netbuilder.compression.pruners import (
    FilterPruner,
    MagnitudePruner,
    MeanStdPruner,
    NMPruner,
    SlimmingPruner,
    SurgeryPruner,
)
from netbuilder.compression.quantizers import (
    DynamicFixedPointQuantizer,
    FixedPointQuantizer,
    FloatingPointQuantizer,
    Int7Quantizer,
    Int8Quantizer,
    Quantizer,
    ShiftQuantizer,
    TernaryQuantizer,
)
from netbuilder.compression.searching import SearchResult, Trial, search
from netbuilder.compression.site import Site, Slot
from netbuilder.compression.targets import Target
from netbuilder.compression.updating import UpdateOverriders, configure, get_state, update
from netbuilder.compression.wrappers import IncrementalQuantizer, MixedQuantizer, RecentralizedQuantizer

__all__ = [
    "OVERRIDERS",
    "ActivationQuantizer",
    "Cost",
    "DynamicActivationQuantizer",
    "DynamicFixedPointQuantizer",
    "Estimate",
    "ExportReport",
    "FilterPruner",
    "FixedPointQuantizer",
    "FloatingPointQuantizer",
    "IncrementalQuantizer",
    "Int7Quantizer",
    "Int8Quantizer",
    "LoRA",
    "LowRank",
    "MagnitudePruner",
    "MeanStdPruner",
    "MixedQuantizer",
    "NMPruner",
    "Overrider",
    "Quantizer",
    "RecentralizedQuantizer",
    "SearchResult",
    "ShiftQuantizer",
    "Site",
    "SlimmingPruner",
    "Slot",
    "SurgeryPruner",
    "Target",
    "TernaryQuantizer",
    "Trial",
    "UpdateOverriders",
    "UseOverrider",
    "configure",
    "estimate",
    "export",
    "get_state",
    "search",
    "setting",
    "update",
]
