"""Data sets as lists of records, and their images decoded once."""

from reidkit.data.decoding import Preprocessing
from reidkit.data.images import ImageSet
from reidkit.data.records import MODALITIES, Dataset, Modality, Record

__all__ = ["MODALITIES", "Dataset", "ImageSet", "Modality", "Preprocessing", "Record"]
