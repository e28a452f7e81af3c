"""State a model, its data, its training and its compression in YAML. docs/config.md describes the format."""

from netbuilder.config.experiment import Experiment, load
from netbuilder.config.registry import register
from netbuilder.config.tree import ConfigError

__all__ = ["ConfigError", "Experiment", "load", "register"]
