"""The features of a training set, however large."""

import copy

import torch
from torch import Tensor

from reidkit.augmentation import TEST_VIEW, View
from reidkit.data import ImageSet
from reidkit.inference import embed
from reidkit.models import Encoder
from reidkit.utils.distributed import current_world

DEVICE_ROWS = 2**17
"""The features that a GPU holds at a time in a distributed run. At ResNet-50's width they take 1 GiB."""


def training_features(encoder: Encoder, images: ImageSet, *, mirror: bool, view: View = TEST_VIEW) -> Tensor:
    """Return the (N, width) unit embeddings, as `embed` does.

    In a distributed run, those of more than `DEVICE_ROWS` images are on the host and in float16. Clustering and
    `centroids` then stream them through the GPU.
    """
    if current_world().size == 1 or len(images) <= DEVICE_ROWS:
        return embed(encoder, images, mirror=mirror, view=view)
    features, piece = torch.empty(len(images), encoder.width, dtype=torch.float16), copy.copy(images)
    for start in range(0, len(images), DEVICE_ROWS):
        rows = slice(start, start + DEVICE_ROWS)
        piece.pixels, piece.cameras = images.pixels[rows], images.cameras[rows]
        features[rows].copy_(embed(encoder, piece, mirror=mirror, view=view).half())
    return features
