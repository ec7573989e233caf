"""Decoded images, served in batches on the device."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import torch
from torch import Tensor

from reidkit.data.decoding import Preprocessing, decode_all
from reidkit.data.records import Modality, Record
from reidkit.utils.arrays import viewed

PREFETCH = 4
DEVICE_SHARE = 0.15
"""The part of a GPU's free memory that one set of images may take."""
_on_host = ContextVar("on_host", default=False)


@contextmanager
def kept_on_host(kept: bool = True) -> Iterator[None]:
    """Let the sets that are made meanwhile stay on the host, however much room the GPU has yet."""
    token = _on_host.set(kept)
    try:
        yield
    finally:
        _on_host.reset(token)


class ImageSet:
    """The images of one modality. It knows their cameras, and neither their identities nor their paths."""

    def __init__(self, pixels: Tensor, cameras: Tensor, modality: Modality, device: torch.device) -> None:
        may_move = device.type == "cuda" and not _on_host.get()
        fits = may_move and pixels.nbytes < DEVICE_SHARE * torch.cuda.mem_get_info(device)[0]
        self.pixels = pixels.to(device) if fits else pixels
        """(N, height, width, 3) bytes, on the device or else on the host."""
        self.cameras = cameras
        self.modality = modality
        self.device = device

    @classmethod
    def load(
        cls, root: Path, records: Sequence[Record], preprocessing: Preprocessing, device: torch.device
    ) -> "ImageSet":
        pixels = viewed(decode_all([root / record.path for record in records], preprocessing))
        return cls(pixels, torch.tensor([record.camera for record in records]), records[0].modality, device)

    def __len__(self) -> int:
        return len(self.pixels)

    def batches(self, indices: Tensor, size: int) -> Iterator[Tensor]:
        """The chosen images, `size` at a time, as `to_unit_range` gives them."""
        chunks = indices.flatten().to(self.pixels.device).split(size)
        gathered = (self.pixels[chunk] for chunk in chunks) if self.pixels.is_cuda else self._prefetched(chunks)
        return (to_unit_range(pixels.to(self.device, non_blocking=True)) for pixels in gathered)

    def _prefetched(self, chunks: Sequence[Tensor]) -> Iterator[Tensor]:
        def gather(chunk: Tensor) -> Tensor:
            # NumPy gathers on this thread alone, where torch would start a second pool of workers.
            pixels = torch.from_numpy(self.pixels.numpy()[chunk.numpy()])
            if self.device.type != "cuda":
                return pixels
            with torch.cuda.device(self.device):
                return pixels.pin_memory()

        pending: deque[Future[Tensor]] = deque()
        with ThreadPoolExecutor(1) as worker:
            for chunk in chunks:
                pending.append(worker.submit(gather, chunk))
                if len(pending) > PREFETCH:
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)


def to_unit_range(pixels: Tensor) -> Tensor:
    """(N, height, width, 3) bytes as (N, 3, height, width) floats from 0 to 1, laid out channels-last."""
    return pixels.permute(0, 3, 1, 2) / 255
