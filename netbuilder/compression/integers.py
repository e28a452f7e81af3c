"""The last passes over a folded net: quantized weights become int8 codes, and quantizers plain operators."""

from __future__ import annotations

from collections import Counter

import numpy as np

from netbuilder.compression.activations import GridQuantizer
from netbuilder.compression.folding import CONVOLUTIONS, FoldedNet, Node, Stored, make_operator
from netbuilder.compression.layers import kind_of
from netbuilder.compression.links import Link
from netbuilder.ops.integers import DEQUANTIZE, QUANTIZE

_LARGEST_CODE = 127
_SMALL_CODE = 64  # Twice as many products of such codes fit in a 16-bit sum.
_KEEP_GRIDS = ("Copy", "Dropout", "Flatten", "MaxPool", "MaxPool1D", "MaxPool2D", "MaxPool3D", "Relu", "Reshape")


def _reads(net: FoldedNet) -> Counter[str]:
    return Counter(name for node in net.nodes for name in node.op.input) + Counter(net.outputs)


def _sole_reader(net: FoldedNet, place: int) -> int | None:
    """The place of the one operator that reads the result of the one at `place`, if it reads it as its first input."""
    name, found = net.nodes[place].op.output[0], []
    for later, node in enumerate(net.nodes[place + 1 :], place + 1):
        found += [later if position == 0 else None for position, each in enumerate(node.op.input) if each == name]
        if name in node.op.output:
            break
    else:
        found += [None] * (name in net.outputs)
    return found[0] if len(found) == 1 else None


def plain_quantizers(net: FoldedNet) -> None:
    """Replace the quantizers of activations that have an operator of their own."""
    for node, step in zip(net.nodes, net.steps(), strict=True):
        if (link := Link.of(step)) and isinstance(link.overrider, GridQuantizer):
            site = link.site(net.arrays)
            is_idle = link.overrider.waits(link.kind) and not site.updated
            kind, arguments = ("Copy", {}) if is_idle else (QUANTIZE, link.overrider.arguments(site))
            node.op = make_operator(kind, node.op.input[:1], node.op.output[0], **arguments)
    net.drop_unread()


def sink_quantizers(net: FoldedNet) -> None:
    """Round just before the next layer, where its kernel can take the codes. That changes no result."""
    for place, node in enumerate(net.nodes):
        is_fixed = node.op.type == QUANTIZE and "scale" in node.arguments and node.op.input == node.op.output
        if not is_fixed or (later := _sole_reader(net, place)) is None:
            continue
        reader = net.nodes[later]
        result, *sides = reader.op.output
        if kind_of(reader.op.type, reader.arguments) in _KEEP_GRIDS and _reads(net).keys().isdisjoint(sides):
            net.nodes.insert(later + 1, Node(make_operator(QUANTIZE, [result], result, **node.arguments), node.layer))
            node.op = make_operator("Copy", node.op.input, node.op.output[0])
    net.nodes = [node for node in net.nodes if not (node.op.type == "Copy" and node.op.input == node.op.output)]


def fold_batch_norms(net: FoldedNet) -> None:
    """Move each batch norm into the layer before it. Quantized weights keep their codes, and get another scale."""
    reads = _reads(net)
    for place, node in enumerate(net.nodes):
        op, later = node.op, _sole_reader(net, place) if node.op.type in ("FC", *CONVOLUTIONS) else None
        if later is None or (norm := net.nodes[later]).op.type != "SpatialBN":
            continue
        are_own = all(name in net.stored and reads[name] == 1 for name in op.input[1:])
        are_known = all(name in net.stored for name in norm.op.input[1:])
        has_same_axis = (norm.arguments.get("order", "NCHW"), 1, 1) == tuple(
            node.arguments.get(name, usual) for name, usual in (("order", "NCHW"), ("axis", 1), ("axis_w", 1))
        )
        sides = [name for name in norm.op.output[1:] if reads[name] > norm.op.input.count(name)]
        if not (are_own and are_known and has_same_axis) or sides:
            continue
        weight, *bias = (net.stored[name] for name in op.input[1:])
        scale, shift, mean, variance = (
            net.stored[name].values.ravel().astype(np.float64) for name in norm.op.input[1:]
        )
        factor = scale / np.sqrt(variance + norm.arguments.get("epsilon", 1e-5))
        net.stored[op.input[1]] = _scaled(weight, factor.reshape(-1, *[1] * (weight.values.ndim - 1)))
        op.input[2:] = op.input[2:] or [net.unused_name(f"{op.output[0]}_b")]
        moved = ((bias[0].values.ravel() if bias else 0) - mean) * factor + shift
        net.stored[op.input[2]] = Stored.of(moved.astype(weight.values.dtype))
        norm.op = make_operator("Copy", norm.op.input[:1], norm.op.output[0])
    net.drop_unread()


def _scaled(weight: Stored, factor: np.ndarray) -> Stored:
    dtype = weight.values.dtype
    if (found := _codes(weight, any_quantizer=True)) is None:
        return Stored.of((weight.values * factor).astype(dtype), weight.bits)
    codes, unit = found[0] * np.sign(factor).astype(dtype), (found[1] * np.where(factor, abs(factor), 1)).astype(dtype)
    return Stored.of(codes * unit, weight.bits, unit)


def _codes(stored: Stored, any_quantizer: bool) -> tuple[np.ndarray, np.ndarray] | None:
    """int8 codes, and the scales that give exactly these values. The scales have the size 1 where they do not vary."""
    values, unit = stored.values, stored.unit
    if values.dtype != np.float32 or values.ndim < 2 or not values.size or stored.bits.max() > 8:
        return None
    for axis in range(unit.ndim):
        unit = unit.take([0], axis) if (unit == unit.take([0], axis)).all() else unit
    if (unit == 1).all() and any_quantizer and (largest := abs(values).max()):  # Fixed point has a power of two.
        unit = unit * 2.0 ** np.ceil(np.log2(largest / 128))
    elif not any_quantizer and stored.bits.max() < 7:
        return None
    unit = np.where(unit == 0, 1, unit).astype(np.float32)
    codes = np.clip(np.rint(values / unit), -_LARGEST_CODE - 1, _LARGEST_CODE)
    is_exact = unit.size == max(unit.shape) and np.array_equal(codes * unit, values)
    return (codes.astype(np.int8), unit) if is_exact else None


def keep_codes(net: FoldedNet, any_quantizer: bool) -> None:
    """Store weights as codes and scales: those of 7 or 8 bits, or with `any_quantizer` all that int8 can hold."""
    written = {name for node in net.nodes for name in node.op.output}
    for name, stored in list(net.stored.items()):
        if name in written or (found := _codes(stored, any_quantizer)) is None:
            continue
        (codes, unit), inputs = found, [net.unused_name(f"{name}_{part}") for part in ("codes", "scale")]
        del net.stored[name]
        net.stored |= zip(inputs, map(Stored.of, (codes, unit.reshape(-1 if unit.size > 1 else ()))), strict=True)
        arguments = {"axis": int(np.argmax(unit.shape))}
        arguments |= {"limit": _SMALL_CODE} if max(-int(codes.min()), codes.max()) <= _SMALL_CODE else {}
        net.nodes.insert(0, Node(make_operator(DEQUANTIZE, inputs, name, **arguments), name))
