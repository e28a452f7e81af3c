"""Lookups in a table that lies on the servers: fetch the rows first, and then look them up here."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from netbuilder.graph.sizes import LEAST_FREE
from netbuilder.ops import derived, registry
from netbuilder.ops.checks import host_indices, integers
from netbuilder.ops.registry import OpContext, operator
from netbuilder.proto import arguments_of, make_argument
from netbuilder.proto.caffe2_pb2 import OperatorDef

SERVERS = "trainer:servers"
"""The blob that holds the connection to the servers."""

_NOT_BY_ROWS = ("axis", "match_outer", "wrap_indices", "dense_gradient")


@operator("Prefetch", outputs=2, host=True, differentiable=False, ragged=(1,))
def prefetch(servers: Any, ids: np.ndarray, *, table: str, rows: int, op: OpContext) -> tuple[np.ndarray, np.ndarray]:
    """The rows of the `table` that the ids name, and the ids' places among them. Each distinct row travels once."""
    ids = integers(ids, f"The values of {op.inputs[1]!r}")
    distinct, places = np.unique(host_indices(ids.reshape(-1), rows, op.inputs[1]), return_inverse=True)
    fetched = servers.fetch_rows(table, distinct)
    spare = np.zeros((LEAST_FREE, *fetched.shape[1:]), fetched.dtype)  # So few ids need no plan of their own.
    return np.concatenate([fetched, spare]), places.reshape(ids.shape).astype(np.int32)


def lookup_of(op: OperatorDef) -> tuple[int, str] | None:
    """If `op` picks rows of its first input, or is the gradient of that: the place of its ids, and its result."""
    arguments, is_gradient = arguments_of(op), any(arg.name == "derived_inputs" for arg in op.arg)
    schema = registry.find(op.type.removesuffix(derived.SUFFIX) if is_gradient else op.type)
    if schema is None or not schema.sparse_gradient or any(arguments.get(name) for name in _NOT_BY_ROWS):
        return None
    count = (
        derived.Derivation.split(arguments, len(op.input), len(op.output))[0].inputs if is_gradient else len(op.input)
    )
    ids = schema.sparse_inputs(count, arguments).get(0)
    return None if ids is None else (ids, op.input[count] if is_gradient else op.output[0])


def only_looked_up(operators: Iterable[OperatorDef], names: Collection[str]) -> set[str]:
    """Those of `names` that the operators read, but only by rows."""
    by_rows, otherwise = set[str](), set[str]()
    for op in operators:
        is_lookup = bool(op.input) and op.input[0] in names and lookup_of(op) is not None
        by_rows.update(op.input[:is_lookup])
        otherwise.update(op.input[is_lookup:], op.output)
    return by_rows - otherwise


def prefetching(operators: Iterable[OperatorDef], tables: dict[str, int]) -> list[OperatorDef]:
    """The operators, with each lookup in one of `tables` (with its number of rows) done on fetched rows.

    A sparse gradient keeps the user's ids, which are those that the servers know.
    """
    rewritten = []
    for op in operators:
        if op.input and (table := op.input[0]) in tables and (lookup := lookup_of(op)):
            (ids, result), op = lookup, copy.deepcopy(op)
            local = [f"{result}/{table}_rows", f"{result}/{table}_places"]
            if all(arg.name != "derived_inputs" for arg in op.arg):
                arguments = [make_argument("table", table), make_argument("rows", tables[table])]
                fetch = OperatorDef(type="Prefetch", input=[SERVERS, op.input[ids]], output=local, arg=arguments)
                fetch.location = op.location
                rewritten.append(fetch)
            op.input[0], op.input[ids] = local
        rewritten.append(op)
    return rewritten
