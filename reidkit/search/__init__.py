"""Searching a gallery of images for the people in other images."""

from reidkit.search.backends import ExactSearch, FaissSearch
from reidkit.search.index import Answer, Index, Match

__all__ = ["Answer", "ExactSearch", "FaissSearch", "Index", "Match"]
