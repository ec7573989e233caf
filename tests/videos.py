"""Small recordings, written with PyAV."""

from fractions import Fraction

import numpy as np


def write_video(path, pictures, times=None, rotation=0):
    """H.264 with reordered frames, at 10 frames a second unless each has a time. The rotation is anticlockwise."""
    import av

    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate=10, options={"qp": "4", "g": "8", "preset": "veryfast"})
        codec = stream.codec_context
        (codec.height, codec.width), codec.time_base = pictures[0].shape[:2], Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(rotation)
        for number, picture in enumerate(pictures):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), format="rgb24")
            frame.pts, frame.time_base = int(1000 * times[number]) if times else 100 * number, codec.time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
