"""The keys under which an exported predictor holds its parts."""

from netbuilder.predictor.keys import predictor_constants

__all__ = ["predictor_constants"]
