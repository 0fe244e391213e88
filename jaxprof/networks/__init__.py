"""Discrete Bayesian networks: a likelihood interval for any query."""

from jaxprof.networks.classifier import Classifier, Prediction
from jaxprof.networks.network import Network

__all__ = ["Classifier", "Network", "Prediction"]
