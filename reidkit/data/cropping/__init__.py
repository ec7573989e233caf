"""From a camera's video and a tracker's boxes to crops in a manifest."""

from reidkit.data.cropping.clip import Summary, crop

__all__ = ["Summary", "crop"]
