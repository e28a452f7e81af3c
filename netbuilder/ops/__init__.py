"""Operators: small functions over the primitives, one file for each family. Importing a family registers it."""

from netbuilder.ops.registry import OpContext, OperatorSchema, UnknownOperatorError, lookup, operator, operator_names

__all__ = ["OpContext", "OperatorSchema", "UnknownOperatorError", "lookup", "operator", "operator_names"]
