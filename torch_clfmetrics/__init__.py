"""Classification metrics for PyTorch that share one fused kernel and one distributed collective.

Every metric is a `ClassificationMetric`, which documents the common methods, such as `update`,
`compute`, `interval` and `plot`. A `MetricCollection` updates several metrics in one pass over the
batch. See also `torch_clfmetrics.functional`, `torch_clfmetrics.lightning` and
`torch_clfmetrics.huggingface`.
"""

import importlib
from typing import TYPE_CHECKING

from torch_clfmetrics.batch.lazy import LazyLogits
from torch_clfmetrics.compat.data_loaders import drop_sampler_padding
from torch_clfmetrics.distributed.loader_batches import each_row_once
from torch_clfmetrics.metrics.accuracy import (
    Accuracy,
    BaselineAccuracy,
    ExactMatch,
    HammingDistance,
)
from torch_clfmetrics.metrics.agreement import (
    BalancedAccuracy,
    CohenKappa,
    ExpectedCost,
    LikelihoodRatios,
    MatthewsCorrCoef,
)
from torch_clfmetrics.metrics.base import ClassificationMetric
from torch_clfmetrics.metrics.calibration import (
    BrierDecomposition,
    CalibrationError,
    ReliabilityCurve,
)
from torch_clfmetrics.metrics.collection import MetricCollection
from torch_clfmetrics.metrics.compare import Compare
from torch_clfmetrics.metrics.groups import ByGroup
from torch_clfmetrics.metrics.losses import (
    BrierScore,
    BrierSkillScore,
    CrossEntropy,
    CrossEntropySkillScore,
    Likelihood,
    LogLikelihood,
    NormalizedEntropy,
    Perplexity,
    RankedProbabilityScore,
)
from torch_clfmetrics.metrics.operating_points import (
    BestThreshold,
    PrecisionAtFixedRecall,
    RecallAtFixedPrecision,
    SensitivityAtSpecificity,
    SpecificityAtSensitivity,
)
from torch_clfmetrics.metrics.paired_tests import DeLongTest, McNemarTest
from torch_clfmetrics.metrics.ranking_curves import (
    ROC,
    DETCurve,
    GainCurve,
    NetBenefit,
    PrecisionRecallCurve,
)
from torch_clfmetrics.metrics.ranking_scores import (
    AUROC,
    EER,
    AveragePrecision,
    FPRAtTPR,
    KolmogorovSmirnov,
    LogAUC,
    PrecisionAtK,
    RecallAtK,
)
from torch_clfmetrics.metrics.ratios import (
    DiceScore,
    F1Score,
    FalseNegativeRate,
    FalsePositiveRate,
    FBetaScore,
    JaccardIndex,
    NegativePredictiveValue,
    Precision,
    Recall,
    SelectionRate,
    Specificity,
    TruePositiveRate,
    YoudenJ,
)
from torch_clfmetrics.metrics.recalibration import (
    CalibrationRatio,
    CalibrationSlope,
    CalibrationTemperature,
)
from torch_clfmetrics.metrics.scalars import as_numbers
from torch_clfmetrics.metrics.score_losses import (
    CoverageError,
    HingeLoss,
    RankingAveragePrecision,
    RankingLoss,
)
from torch_clfmetrics.metrics.selective import AURC, RiskCoverageCurve
from torch_clfmetrics.metrics.spans import SpanF1Score, SpanPrecision, SpanRecall
from torch_clfmetrics.metrics.tables import ConfusionMatrix, StatScores
from torch_clfmetrics.metrics.two_models import Agreement, KLDivergence
from torch_clfmetrics.report import ClassificationReport

__all__ = [
    "AURC",
    "AUROC",
    "EER",
    "ROC",
    "Accuracy",
    "Agreement",
    "AveragePrecision",
    "BalancedAccuracy",
    "BaselineAccuracy",
    "BestThreshold",
    "BrierDecomposition",
    "BrierScore",
    "BrierSkillScore",
    "ByGroup",
    "CalibrationError",
    "CalibrationRatio",
    "CalibrationSlope",
    "CalibrationTemperature",
    "ClassificationMetric",
    "ClassificationReport",
    "CohenKappa",
    "Compare",
    "ConfusionMatrix",
    "CoverageError",
    "CrossEntropy",
    "CrossEntropySkillScore",
    "DETCurve",
    "DeLongTest",
    "DiceScore",
    "ExactMatch",
    "ExpectedCost",
    "F1Score",
    "FBetaScore",
    "FPRAtTPR",
    "FalseNegativeRate",
    "FalsePositiveRate",
    "GainCurve",
    "HammingDistance",
    "HingeLoss",
    "JaccardIndex",
    "KLDivergence",
    "KolmogorovSmirnov",
    "LazyLogits",
    "Likelihood",
    "LikelihoodRatios",
    "LogAUC",
    "LogLikelihood",
    "MatthewsCorrCoef",
    "McNemarTest",
    "MetricCollection",
    "NegativePredictiveValue",
    "NetBenefit",
    "NormalizedEntropy",
    "Perplexity",
    "Precision",
    "PrecisionAtFixedRecall",
    "PrecisionAtK",
    "PrecisionRecallCurve",
    "RankedProbabilityScore",
    "RankingAveragePrecision",
    "RankingLoss",
    "Recall",
    "RecallAtFixedPrecision",
    "RecallAtK",
    "ReliabilityCurve",
    "RiskCoverageCurve",
    "SelectionRate",
    "SensitivityAtSpecificity",
    "SpanF1Score",
    "SpanPrecision",
    "SpanRecall",
    "Specificity",
    "SpecificityAtSensitivity",
    "StatScores",
    "TruePositiveRate",
    "YoudenJ",
    "as_numbers",
    "drop_sampler_padding",
    "each_row_once",
]

# `__getattr__` is hidden from type checkers, which would otherwise accept any attribute name.
if TYPE_CHECKING:
    from torch_clfmetrics import classification as classification
    from torch_clfmetrics import functional as functional
else:

    def __getattr__(name):
        """Lazily import `classification`, `functional` and classes such as `BinaryAccuracy`."""
        if name in ("classification", "functional"):
            return importlib.import_module(f"{__name__}.{name}")
        if name.startswith(("Binary", "Multiclass", "Multilabel")):
            classification_module = importlib.import_module(f"{__name__}.classification")
            if name in classification_module.__all__:
                return getattr(classification_module, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
