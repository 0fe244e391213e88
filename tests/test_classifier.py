"""The classifier among scikit-learn's tools."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_predict
from sklearn.naive_bayes import CategoricalNB
from sklearn.utils.estimator_checks import check_estimator

from jaxprof import JaxprofWarning
from jaxprof.networks import Classifier, Network

RNG = np.random.default_rng(0)
IS_ILL = RNG.random(120) < 0.4
X = pd.DataFrame({name: np.where(IS_ILL ^ (RNG.random(120) < 0.2), "y", "n") for name in "ab"})
Y = pd.Series(np.where(IS_ILL, "ill", "fit"), name="state")
NETWORK = Network.naive_bayes({"state": ["ill", "fit"], "a": ["y", "n"], "b": ["y", "n"]}, "state")


@pytest.mark.parametrize("network", [None, NETWORK])
def test_cross_validated_probabilities_match_scikit_learn(network):
    options = {"cv": 3, "method": "predict_proba"}
    expected = cross_val_predict(CategoricalNB(alpha=1e-10), X == "y", Y, **options)
    np.testing.assert_allclose(cross_val_predict(Classifier(network), X, Y, **options), expected)


def test_the_classes_are_sorted():
    classifier = Classifier(NETWORK).fit(X, Y)
    assert classifier.classes_.tolist() == ["fit", "ill"]
    assert roc_auc_score(Y, classifier.predict_proba(X)[:, 1]) > 0.8
    low, high = classifier.predict_set(X[:1])[0].intervals["ill"]
    assert low < classifier.predict_proba(X[:1])[0, 1] < high


@pytest.mark.parametrize(("feature", "target"), [("a", "a"), ("a", "A"), ("class", None)])
def test_a_target_that_is_named_like_a_feature(feature, target):
    features = X.rename(columns={"a": feature})
    actual = Classifier().fit(features, Y.rename(target)).predict_proba(features)
    np.testing.assert_allclose(actual, Classifier().fit(X, Y).predict_proba(X))


def test_integer_codes_are_not_taken_for_the_names_of_states():
    classifier = Classifier(NETWORK).fit(X, IS_ILL.astype(int))
    assert classifier.network_.states["state"] == [0, 1]
    assert classifier.fit_.params["state"][1] == pytest.approx(IS_ILL.mean())


def test_a_value_that_the_fit_did_not_see_counts_as_missing():
    classifier = Classifier().fit(X, Y)
    with pytest.warns(JaxprofWarning, match="'a'.*'maybe'"):
        unseen, missing = classifier.predict_proba({"a": ["maybe", None], "b": ["y", "y"]})
    np.testing.assert_allclose(unseen, missing)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_estimator_checks_pass():
    results = check_estimator(Classifier(), on_fail=None)
    assert len(results) > 40
    assert [result["check_name"] for result in results if result["status"] == "failed"] == []
