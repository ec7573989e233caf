"""Retrieval metrics, the benchmarks' protocols, re-ranking and label quality."""

from reidkit.evaluation.labels import LabelQuality, label_agreement, label_quality
from reidkit.evaluation.metrics import Scores, evaluate
from reidkit.evaluation.reranking import rerank
from reidkit.evaluation.search import Evaluator, Search

__all__ = ["Evaluator", "LabelQuality", "Scores", "Search", "evaluate", "label_agreement", "label_quality", "rerank"]
