"""Searching a gallery of images for the people in other images."""

from reidkit.search.answers import Answer, Match
from reidkit.search.backends import ExactSearch, FaissSearch
from reidkit.search.index import Index
from reidkit.search.selection import Filter

__all__ = ["Answer", "ExactSearch", "FaissSearch", "Filter", "Index", "Match"]
