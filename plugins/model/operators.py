"""What a model's operators say about how far a trial run of it can be trusted.

Names in capitals are TFLite's, and the others ONNX's. ExecuTorch's kernels are not listed, and all
count as custom, for which the stricter rules hold.
"""

from collections.abc import Collection

from inferd.sdk.plugin import Model, Placement

#: The values decide how long these run.
LOOPS = {"Loop", "WHILE", "STABLEHLO_WHILE", "BeamSearch", "GreedySearch", "Sampling"}
LOOPS |= {"jump_false"}  # ExecuTorch's instruction for both loops and branches

#: These run graphs of their own, whose operators are not listed.
BRANCHES = LOOPS | {"If", "IF", "Scan", "SequenceMap"}

#: The values decide how many results these give, so a result's place tells nothing of its row.
SELECTIONS = {"NonMaxSuppression", "NonZero", "Compress", "Unique", "WHERE", "UNIQUE"}
SELECTIONS |= {"NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5", "TFLite_Detection_PostProcess"}

#: These take one scale from all of their input.
DYNAMIC_QUANTISATION = {"DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"}

#: Behind these lie paths that only some values take.
COMPARISONS = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal", "Where"}
COMPARISONS |= {"GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL", "EQUAL", "NOT_EQUAL"}
COMPARISONS |= {"ThresholdedRelu", "Shrink", "SELECT", "SELECT_V2"}

#: These give the number of a class.
CHOICES = {"ArgMax", "ArgMin", "ARG_MAX", "ARG_MIN"}
CHOICES |= {"LinearClassifier", "SVMClassifier", "TreeEnsembleClassifier"}

#: Through these a real number can become a size or an index, and so make a run fail.
STEERING = BRANCHES | SELECTIONS | CHOICES | {"Cast", "CastLike", "CAST", "TopK", "TOPK_V2"}
STEERING |= {"Range", "RANGE", "Resize", "Upsample", "OneHot", "Dropout", "RoiAlign", "MaxRoiPool"}


def find(model: Model, operators: Collection[str]) -> Placement | None:
    """The model's first use of one of these, in any domain."""
    uses = (each for each in model.plan.operators if each.operator.rpartition(".")[2] in operators)
    return next(uses, None)


def has_custom(model: Model) -> bool:
    """Whether an operator is a plugin's, a vendor's or a function, which may do anything."""
    return any(
        each.backend == "layers" or each.operator.rpartition(".")[0] not in ("", "ai.onnx.ml")
        for each in model.plan.operators
    )
