"""Cases for losses, metrics and reductions."""

from __future__ import annotations

import numpy as np

from tests.support.operator_cases.case import TIED, Case, f32, flags, i32, i64, positive, real, unit

LOSS = {"outputs": 2, "seeded": (1,)}
LABELS = i32([2, 0, 3])
SOFT_LABELS = f32([[0.25, 0.75, 0], [0.5, 0.25, 0.25]])
PIXEL_LABELS = i32([[[0, 2], [1, -1]], [[1, 1], [2, 0]]])
TIES = f32([[1, 3, 3], [2, 2, 2], [1, 0, 1]])

LOSSES = [
    Case("SoftmaxWithLoss", real(3, 4), LABELS, **LOSS),
    Case("SoftmaxWithLoss", real(3, 4), LABELS.reshape(3, 1), scale=0.5, **LOSS),
    Case("SoftmaxWithLoss", real(3, 4), LABELS, positive(3), **LOSS),
    Case("SoftmaxWithLoss", real(3, 4), LABELS, f32([0, 0, 0]), smooth=False, **LOSS),
    Case("SoftmaxWithLoss", real(3, 4), LABELS, positive(3), average_by_batch_size=1, **LOSS),
    Case("SoftmaxWithLoss", real(3, 4), LABELS, only_loss=1, **LOSS),
    Case("SoftmaxWithLoss", real(3, 2, 2), LABELS, **LOSS),
    Case("SoftmaxWithLoss", real(2, 2, 3), i32([[0, 2], [1, 1]]), axis=2, **LOSS),
    Case("SoftmaxWithLoss", real(0, 4), i32([]), **LOSS),
    Case("SoftmaxWithLoss", real(2, 3), SOFT_LABELS, label_prob=1, **LOSS),
    Case("SoftmaxWithLoss", real(2, 3), SOFT_LABELS, positive(2), label_prob=1, **LOSS),
    Case("SpatialSoftmaxWithLoss", real(2, 3, 2, 2), PIXEL_LABELS, **LOSS),
    Case("SpatialSoftmaxWithLoss", real(2, 3, 2, 2), PIXEL_LABELS, positive(2, 2, 2), **LOSS),
    Case("SpatialSoftmaxWithLoss", real(2, 3, 2, 2), PIXEL_LABELS, scale=0.5, differs="outputs", **LOSS),
    Case("LabelCrossEntropy", unit(3, 4), LABELS),
    Case("LabelCrossEntropy", unit(3, 4), LABELS.reshape(3, 1)),
    Case("LabelCrossEntropy", unit(4), i32([2])),
    Case("LabelCrossEntropy", f32([[0, 1]]), i32([0]), smooth=False),
    Case("CrossEntropy", unit(2, 3), SOFT_LABELS),
    Case("CrossEntropy", unit(3), unit(1, 3)),
    Case("CrossEntropy", f32([[0, 1]]), f32([[0.5, 0.5]]), smooth=False),
    *[Case("SigmoidCrossEntropyWithLogits", real(*shape), unit(*shape)) for shape in ((3, 4), (2, 2, 3), (4,))],
    Case("SigmoidCrossEntropyWithLogits", f32([[0], [200], [-200]]), f32([[1], [0], [0]])),
    Case("SigmoidCrossEntropyWithLogits", real(2, 3), f32([[0, 1, 1], [1, 0, 0]]), log_D_trick=True),
    Case("SigmoidCrossEntropyWithLogits", real(2, 3), f32([[0, 1, 1], [1, 0, 0]]), unjoined_lr_loss=True),
    Case("WeightedSigmoidCrossEntropyWithLogits", real(2, 3), unit(2, 3), positive(2, 3)),
    *[Case("AveragedLoss", real(*shape)) for shape in ((5,), (2, 3), (0,))],
    Case("MakeTwoClass", unit(3)),
    Case("MakeTwoClass", unit(3, 1)),
    Case("MarginRankingCriterion", real(6), real(6), i32([1, -1, 1, 1, -1, -1])),
    Case("MarginRankingCriterion", real(6), real(6), i32([1, -1, 1, 1, -1, -1]), margin=0.2),
    Case("CosineEmbeddingCriterion", real(6), i32([1, -1, 1, -1, -1, -1])),
    Case("CosineEmbeddingCriterion", real(6), i32([1, -1, 1, -1, -1, -1]), margin=0.5),
    Case("BernoulliJSD", unit(5), unit(5)),
    Case("PairWiseLoss", real(4), f32([0, 1, 1, 2])),
    Case("PairWiseLoss", real(5, 1), f32([[0], [1], [2], [1], [1]]), i32([3, 0, 2])),
]

METRICS = [
    Case("Accuracy", real(5, 4), i32([0, 1, 2, 3, 0])),
    *[Case("Accuracy", real(5, 4), i32([0, 1, 2, 3, 0]), top_k=k) for k in (2, 3, 4)],
    *[Case("Accuracy", TIES, i32(labels), top_k=k) for k in (1, 2) for labels in ([1, 0, 0], [2, 1, 2], [0, 2, 1])],
    Case("MultiClassAccuracy", real(6, 4), i32([0, 1, 1, 3, 0, 1]), outputs=2),
    Case("MultiClassAccuracy", TIES, i32([1, 1, 0]), outputs=2),
    Case("Perplexity", unit(5)),
    Case("Summarize", real(3, 4)),
    Case("Summarize", real(1)),
    Case("Histogram", f32([0, 0.5, 1, 1.5, 2.9]), f32([[2]]), bin_edges=[0.0, 1.0, 2.0, 3.0]),
    Case("AccumulateHistogram", real(9), lower_bound=-1.0, upper_bound=1.0, num_buckets=4, outputs=2),
    Case("Print", i32([1, 2]), outputs=0),
    Case("Assert", flags([1, 1]), outputs=0),
    Case("Assert", i64([3]), error_msg="never", outputs=0),
    Case("EnforceFinite", real(3), outputs=0),
    Case("NanCheck", real(2, 2), real(3)),
]

REDUCTIONS = [
    *[
        Case(name, real(2, 3, 2), **arguments)
        for name in ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL1", "ReduceL2")
        for arguments in ({}, {"keepdims": 0}, {"axes": [1]}, {"axes": [2, 0], "keepdims": 0}, {"axes": [-1]})
    ],
    *[Case(name, TIES, axes=[1], **TIED) for name in ("ReduceMax", "ReduceMin")],
    *[Case(name, i32([[1, 2], [4, -9]]), axes=[1]) for name in ("ReduceSum", "ReduceMax", "ReduceMin")],
    *[Case(name, real(0, 3), axes=[0]) for name in ("ReduceSum", "ReduceMean", "ReduceL1", "ReduceL2")],
    Case("ReduceMax", real(0, 3), axes=[1]),
    Case("ReduceL2", f32([[0, 0], [3, 4]]), axes=[1], differs="gradients"),
    *[
        case
        for kind in ("Sum", "Mean", "Max")
        for case in (
            *[
                Case(f"Reduce{side}{kind}", real(2, 3, 2), **count)
                for side in ("Front", "Back")
                for count in ({}, {"num_reduce_dim": 2}, {"num_reduce_dim": 3}, {"num_reduce_dim": 0})
            ],
            Case(f"ReduceFront{kind}", real(3, 4), i32([1, 3, 2, 3])),
            Case(f"ReduceBack{kind}", real(2, 2, 3), i32([1, 3, 2, 3])),
        )
    ],
    Case("ReduceFrontSum", real(0, 3)),
    Case("ReduceFrontSum", i32([[1, 2], [3, 4]])),
    Case("ReduceBackMax", TIES, **TIED),
    Case("ReduceFrontWeightedSum", real(3, 2), real(3)),
    Case("ReduceTailSum", real(2, 3, 2)),
    *[Case(name, real(2, 3), **a) for name in ("SumElements", "SumSqrElements") for a in ({}, {"average": True})],
    Case("SumElements", real(0, 3), average=True),
    Case("SumElementsInt", i32([[1, 2], [3, 4]])),
    *[Case("LpNorm", real(2, 3), p=p, average=average) for p in (1, 2) for average in (False, True)],
    Case("LpNorm", real(4)),
    *[Case(name, real(2, 3, 4)) for name in ("RowwiseMax", "ColwiseMax")],
    Case("RowwiseMax", TIES[None], **TIED),
    Case("Moments", real(2, 3, 2), outputs=2, seeded=(0, 1)),
    Case("Moments", real(2, 3, 2), axes=[0, 2], keepdims=0, outputs=2, seeded=(0, 1)),
]

RANKING = [
    *[
        Case(name, x, **arguments)
        for name in ("ArgMax", "ArgMin")
        for x, arguments in (
            (real(2, 3, 4), {}),
            (real(2, 3, 4), {"axis": 1, "keepdims": 0}),
            (TIES, {"axis": 0}),
            (i64([[1, 5], [7, 2]]), {"axis": 1}),
        )
    ],
    Case("TopK", real(3, 5), k=2, outputs=2),
    Case("TopK", real(2, 4, 3), k=2, axis=1, outputs=3),
    Case("TopK", real(5), k=5, outputs=3),
    Case("TopK", real(2, 2), k=3, outputs=3),
    Case("TopK", TIES, k=2, outputs=2, smooth=False),
    Case("TopK", real(2, 4), i64([2]), outputs=2),
    Case("TopK", f32([-np.inf, 1, -np.inf]), k=2, outputs=2, smooth=False),
    Case("FlexibleTopK", real(3, 4), i64([1, 4, 2]), outputs=2),
    Case("LengthsTopK", real(6), i32([3, 0, 1, 2]), k=2, outputs=2),
]

FAMILIES = {"losses": LOSSES, "metrics": METRICS, "reductions": REDUCTIONS, "ranking": RANKING}
