"""Cases for the operators on segments and sequences."""

from __future__ import annotations

import numpy as np

from tests.support.operator_cases.case import TIED, Case, f32, i32, i64, real

LENGTHS = i32([2, 0, 3])
IDS = i64([3, 0, 3, 1, 1])
SORTED = i32([0, 0, 1, 2, 2])
UNSORTED = i32([3, 0, 3, 1, 0])

SEGMENTS = [
    *[
        case
        for kind in ("Sum", "Mean")
        for case in (
            Case(f"SparseLengths{kind}", real(4, 3), IDS, LENGTHS),
            Case(f"SparseLengths{kind}", real(4), i32([1, 1]), i32([2])),
            Case(f"SparseLengths{kind}", real(4, 2, 2), IDS, LENGTHS),
            Case(f"SparseLengths{kind}", real(4, 3), i32([]), i32([0, 0])),
            Case(f"SparseLengths{kind}", real(4, 3), i32([]), i32([])),
            Case(f"Lengths{kind}", real(5, 2), LENGTHS),
            Case(f"Lengths{kind}", real(5), LENGTHS),
            Case(f"SortedSegment{kind}", real(5, 2), SORTED),
            Case(f"UnsortedSegment{kind}", real(5, 2), UNSORTED),
            Case(f"UnsortedSegment{kind}", real(5), UNSORTED, num_segments=6),
            Case(f"SparseSortedSegment{kind}", real(4, 2), IDS, SORTED),
            Case(f"SparseUnsortedSegment{kind}", real(4, 2), IDS, UNSORTED),
        )
    ],
    Case("SparseLengthsWeightedSum", real(4, 3), real(5), IDS, LENGTHS),
    Case("SparseLengthsWeightedSum", real(4, 3), real(5), IDS, LENGTHS, grad_on_weights=1),
    Case("SparseLengthsWeightedSum", np.ones((4, 2), np.float16), real(5), IDS, LENGTHS, differs="gradients"),
    Case("SparseLengthsPositionalWeightedSum", real(4, 3), real(3), IDS, LENGTHS),
    Case("LengthsWeightedSum", real(5, 2), real(5), LENGTHS),
    Case("LengthsWeightedSum", real(5, 2), real(5), LENGTHS, grad_on_weights=1),
    Case("LengthsMax", real(5, 2), LENGTHS),
    Case("LengthsMax", f32([[1, 2], [1, 0]]), i32([2]), **TIED),
    Case("SortedSegmentWeightedSum", real(5, 2), real(5), SORTED),
    Case("UnsortedSegmentWeightedSum", real(5, 2), real(5), UNSORTED),
    Case("SparseSortedSegmentWeightedSum", real(4, 2), real(5), IDS, SORTED),
    Case("SparseUnsortedSegmentWeightedSum", real(4, 2), real(5), IDS, UNSORTED, num_segments=5),
    *[
        Case(f"SortedSegmentRange{kind}", real(5, 2), SORTED)
        for kind in ("Sum", "Mean", "Max", "LogSumExp", "LogMeanExp")
    ],
]

LENGTH_FORMS = [
    *[Case(name, LENGTHS) for name in ("LengthsToSegmentIds", "LengthsToRanges", "LengthsToOffsets")],
    *[Case(name, LENGTHS) for name in ("LengthsRangeFill", "LengthsToWeights")],
    *[Case(name, i32([])) for name in ("LengthsToSegmentIds", "LengthsToRanges", "LengthsRangeFill")],
    Case("LengthsToOffsets", LENGTHS, include_last_offset=True),
    Case("LengthsToWeights", LENGTHS, power=1.5),
    Case("LengthsToShape", i32([2, 2, 2])),
    *[Case(name, i32([0, 0, 2, 2, 2])) for name in ("SegmentIdsToLengths", "SegmentIdsToRanges")],
    *[Case(name, i64([1, 1]), real(4, 1)) for name in ("SegmentIdsToLengths", "SegmentIdsToRanges")],
    Case("SegmentIdsToLengths", i32([])),
    Case("LengthsSplit", i32([9, 4, 1]), n_split=3),
    Case("LengthsSplit", i32([9, 4]), i32([2])),
    Case("LengthsTile", real(3, 2), LENGTHS),
    Case("LengthsGather", real(5, 2), LENGTHS, i64([2, 1, 0, 2])),
    Case("GatherRanges", real(6), i32([[[0, 1], [2, 2]], [[4, 2], [5, 0]]]), outputs=2),
]

SEQUENCES = [
    Case("PackSegments", LENGTHS, real(5, 2)),
    Case("PackSegments", i64([1, 2]), i32([5, 6, 7])),
    Case("PackSegments", LENGTHS, real(5), max_length=4, return_presence_mask=True, outputs=2),
    Case("PackSegments", LENGTHS, real(5), max_length=2, differs="gradients"),
    Case("PackSegments", LENGTHS, real(5), pad_minf=True, smooth=False),
    Case("UnpackSegments", LENGTHS, real(3, 3, 2)),
    Case("UnpackSegments", LENGTHS, real(3, 2), max_length=2),
    Case("LengthsPad", real(5, 2), LENGTHS, target_length=4, padding_value=-1.0),
    Case("PackRNNSequence", real(5, 2), LENGTHS),
    Case("UnpackRNNSequence", real(3, 3, 2), LENGTHS),
    Case("ReversePackedSegs", real(4, 3, 2), LENGTHS),
    Case("VariableLengthSequencePadding", real(4, 3, 2), LENGTHS, in_place={0: 0}),
    Case("AddPadding", real(5, 2), LENGTHS, outputs=2),
    Case("AddPadding", real(3), padding_width=2, end_padding_width=0),
    Case("AddPadding", real(5, 2), LENGTHS, real(2), outputs=2),
    Case("AddPadding", real(5, 2), LENGTHS, real(2), real(2), padding_width=1, end_padding_width=2, outputs=2),
    Case("RemovePadding", real(7, 2), i32([3, 4]), outputs=2),
    Case("RemovePadding", real(5), padding_width=2, end_padding_width=1),
    Case("GatherPadding", real(7, 2), i32([3, 4]), padding_width=2, end_padding_width=1, outputs=2),
    Case("GatherPadding", real(7, 2), i32([3, 4])),
    Case("BatchSparseToDense", i64([2, 0, 1]), i64([3, 0, 1]), real(3), dense_last_dim=4, default_value=0.5),
    Case("BatchSparseToDense", i64([2, 0, 1]), i64([3, 0, 1]), real(3), real(3, 5)),
    Case("BatchDenseToSparse", i64([2, 0, 1]), i64([3, 0, 1]), real(3, 4)),
    Case("SinusoidPositionEncoding", i32([[1, 1], [2, 2], [3, 3]]), embedding_size=5),
    Case("SinusoidPositionEncoding", i32([[3], [7]]), embedding_size=4, alpha=100.0, amplitude=2.0),
]


def quantized_table(bits: int) -> np.ndarray:
    """Four rows of three bytes of codes, each followed by a scale and an offset."""
    codes = (np.arange(12) * 23).astype(np.uint8).reshape(4, 3)
    ends = np.array([[0.5, -1], [0.25, 0], [1, 2], [0.125, -3]], "<f4" if bits == 8 else "<f2")
    return np.concatenate([codes, ends.view(np.uint8)], 1)


QUANTIZED = [
    case
    for bits in (8, 4, 2)
    for case in (
        Case(f"FloatToFused{bits}BitRowwiseQuantized", real(3, 8)),
        Case(f"FloatToFused{bits}BitRowwiseQuantized", f32([[2, 2, 2, 2]])),
        Case(f"Fused{bits}BitRowwiseQuantizedToFloat", quantized_table(bits)),
        Case(f"SparseLengthsSumFused{bits}BitRowwise", quantized_table(bits), IDS, LENGTHS),
        Case(f"SparseLengthsMeanFused{bits}BitRowwise", quantized_table(bits), IDS, LENGTHS),
        Case(f"SparseLengthsSum{bits}BitRowwiseSparse", quantized_table(bits), IDS, LENGTHS, i32([2, -1, 0, 3, 1])),
    )
] + [Case("GatherFused8BitRowwise", quantized_table(8), IDS)]

FAMILIES = {"quantized": QUANTIZED, "segments": SEGMENTS, "lengths": LENGTH_FORMS, "sequences": SEQUENCES}
