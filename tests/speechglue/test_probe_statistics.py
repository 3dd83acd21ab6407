import numpy as np
import pytest
from scipy import stats
from sklearn import metrics
from sklearn.linear_model import Ridge as SklearnRidge
from sklearn.preprocessing import scale

from pytest_asrdiff.speechglue.heads import Ridge
from pytest_asrdiff.speechglue.metrics import compute_metric, jackknife_chance, jackknife_metric

REFERENCE_METRICS = {
    "accuracy": metrics.accuracy_score,
    "f1": metrics.f1_score,
    "matthews": metrics.matthews_corrcoef,
    "pearson": lambda labels, predicted: stats.pearsonr(labels, predicted)[0],
    "spearman": lambda labels, predicted: stats.spearmanr(labels, predicted)[0],
}


@pytest.mark.parametrize(
    ("metric", "class_count"),
    [("accuracy", 3), ("f1", 2), ("matthews", 2), ("matthews", 4), ("pearson", 9), ("spearman", 9)],
)
def test_metrics_and_jackknife_shifts_match_reference(metric, class_count):
    rng = np.random.default_rng(0)
    labels, clusters = rng.integers(class_count, size=60) * 1.0, np.arange(60) // 2
    predicted = np.where(rng.random(60) < 0.5, labels, rng.integers(class_count, size=60))
    statistic = jackknife_metric(metric, predicted, labels, clusters)
    compute_expected = REFERENCE_METRICS[metric]
    for value in (statistic.value, compute_metric(metric, predicted, labels)):
        assert value == pytest.approx(compute_expected(labels, predicted))
    leave_one_out = [
        compute_expected(labels[clusters != cluster], predicted[clusters != cluster])
        for cluster in range(30)
    ]
    assert statistic.value + statistic.shifts == pytest.approx(
        leave_one_out, abs=0.01 if metric == "spearman" else 1e-9
    )


@pytest.mark.parametrize(
    ("metric", "chance"), [("accuracy", 0.7), ("f1", 6 / 13), ("matthews", 0), ("pearson", 0)]
)
def test_chance_is_score_of_best_constant_prediction(metric, chance):
    labels = np.array([0.0] * 7 + [1.0] * 3)
    assert jackknife_chance(metric, labels, np.arange(10)).value == pytest.approx(chance)
    constant = np.full(10, 1.0 * (metric == "f1"))
    assert compute_metric(metric, constant, labels) == pytest.approx(chance)


@pytest.mark.parametrize("width", [5, 80])
def test_ridge_matches_scikit_learn(width):
    rng = np.random.default_rng(0)
    features, targets = rng.normal(3, 2, (30, width)), rng.normal(size=(30, 2))
    (centered,) = Ridge(features).predict_centered(features, targets, np.array([0.5]))
    expected = SklearnRidge(0.5 * width).fit(scale(features), targets).predict(scale(features))
    assert centered + targets.mean(axis=0) == pytest.approx(expected)
