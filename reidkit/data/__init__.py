"""Data sets as lists of records, and their images decoded once."""

from reidkit.data.decoding import Preprocessing
from reidkit.data.images import ImageSet
from reidkit.data.inputs import as_inputs
from reidkit.data.records import MODALITIES, UNKNOWN, Dataset, Modality, Record
from reidkit.data.walking import find_images

__all__ = [
    "MODALITIES",
    "UNKNOWN",
    "Dataset",
    "ImageSet",
    "Modality",
    "Preprocessing",
    "Record",
    "as_inputs",
    "find_images",
]
