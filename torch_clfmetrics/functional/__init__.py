"""A function for every metric, under its name in snake case.

Each function takes a batch, followed by the constructor arguments of its class, and returns what
`compute` would return for that batch. It keeps no state and never communicates with other ranks, so
it takes no sync options and no `compute_on_cpu`. It checks for invalid values, which requires
synchronizing with a GPU. It is thread-safe. Inside `torch.compile`, it causes a graph break.

>>> f1_score([0.9, 0.8, 0.6, 0.1], [1, 1, 0, 0], "binary")
tensor(0.8000, dtype=torch.float64)
>>> accuracy([0, 2, 1], [0, 2, 2], "multiclass", num_classes=3, sample_weight=[1, 1, 2])
tensor(0.5000, dtype=torch.float64)
"""

from torch_clfmetrics.functional.factory import create_function, create_three_input_function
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
from torch_clfmetrics.metrics.calibration import (
    BrierDecomposition,
    CalibrationError,
    ReliabilityCurve,
)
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

accuracy = create_function(Accuracy)
agreement = create_function(Agreement)
aurc = create_function(AURC)
auroc = create_function(AUROC)
average_precision = create_function(AveragePrecision)
balanced_accuracy = create_function(BalancedAccuracy)
baseline_accuracy = create_function(BaselineAccuracy)
best_threshold = create_function(BestThreshold)
brier_decomposition = create_function(BrierDecomposition)
brier_score = create_function(BrierScore)
brier_skill_score = create_function(BrierSkillScore)
by_group = create_three_input_function(ByGroup)
calibration_error = create_function(CalibrationError)
calibration_ratio = create_function(CalibrationRatio)
calibration_slope = create_function(CalibrationSlope)
calibration_temperature = create_function(CalibrationTemperature)
cohen_kappa = create_function(CohenKappa)
compare = create_three_input_function(Compare)
confusion_matrix = create_function(ConfusionMatrix)
coverage_error = create_function(CoverageError)
cross_entropy = create_function(CrossEntropy)
cross_entropy_skill_score = create_function(CrossEntropySkillScore)
delong_test = create_three_input_function(DeLongTest)
det_curve = create_function(DETCurve)
dice_score = create_function(DiceScore)
eer = create_function(EER)
exact_match = create_function(ExactMatch)
expected_cost = create_function(ExpectedCost)
f1_score = create_function(F1Score)
false_negative_rate = create_function(FalseNegativeRate)
false_positive_rate = create_function(FalsePositiveRate)
fbeta_score = create_function(FBetaScore)
fpr_at_tpr = create_function(FPRAtTPR)
gain_curve = create_function(GainCurve)
hamming_distance = create_function(HammingDistance)
hinge_loss = create_function(HingeLoss)
jaccard_index = create_function(JaccardIndex)
kl_divergence = create_function(KLDivergence)
kolmogorov_smirnov = create_function(KolmogorovSmirnov)
likelihood = create_function(Likelihood)
likelihood_ratios = create_function(LikelihoodRatios)
log_auc = create_function(LogAUC)
log_likelihood = create_function(LogLikelihood)
matthews_corr_coef = create_function(MatthewsCorrCoef)
mcnemar_test = create_three_input_function(McNemarTest)
negative_predictive_value = create_function(NegativePredictiveValue)
net_benefit = create_function(NetBenefit)
normalized_entropy = create_function(NormalizedEntropy)
perplexity = create_function(Perplexity)
precision = create_function(Precision)
precision_at_fixed_recall = create_function(PrecisionAtFixedRecall)
precision_at_k = create_function(PrecisionAtK)
precision_recall_curve = create_function(PrecisionRecallCurve)
ranked_probability_score = create_function(RankedProbabilityScore)
ranking_average_precision = create_function(RankingAveragePrecision)
ranking_loss = create_function(RankingLoss)
recall = create_function(Recall)
recall_at_fixed_precision = create_function(RecallAtFixedPrecision)
recall_at_k = create_function(RecallAtK)
reliability_curve = create_function(ReliabilityCurve)
risk_coverage_curve = create_function(RiskCoverageCurve)
roc = create_function(ROC)
selection_rate = create_function(SelectionRate)
sensitivity_at_specificity = create_function(SensitivityAtSpecificity)
span_f1_score = create_function(SpanF1Score)
span_precision = create_function(SpanPrecision)
span_recall = create_function(SpanRecall)
specificity = create_function(Specificity)
specificity_at_sensitivity = create_function(SpecificityAtSensitivity)
stat_scores = create_function(StatScores)
true_positive_rate = create_function(TruePositiveRate)
youden_j = create_function(YoudenJ)
