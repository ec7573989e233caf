"""The cross-camera sampler, favouring the images that have been drawn least."""

from dataclasses import dataclass

import numpy as np

from reidkit.samplers import CrossCameraSampler


@dataclass(frozen=True, kw_only=True)
class LeastVisitedSampler(CrossCameraSampler):
    """Draws as `CrossCameraSampler` does, but prefers the images that have been drawn least, as HCD's code does."""

    visits: np.ndarray
    """A scratch copy, since it also counts draws that end in a dropped batch."""
    subclusters: np.ndarray

    def draw(self, members: np.ndarray, cameras: np.ndarray, rng: np.random.Generator) -> list[int]:
        drawn = super().draw(members, cameras, rng)
        np.add.at(self.visits, drawn, 1)
        return drawn

    def anchor(self, members: np.ndarray, rng: np.random.Generator) -> int:
        return rng.choice(members[self.visits[members] == self.visits[members].min()])

    def companions(self, pool: np.ndarray, same_camera: bool, rng: np.random.Generator) -> np.ndarray:
        if len(pool) < self.instances:
            return super().companions(pool, same_camera, rng)
        wanted, shuffled = self.instances - 1, rng.permutation(pool)
        least = self.visits[shuffled] == self.visits[pool].min()
        candidates = shuffled[least]
        if same_camera and len(candidates) >= self.instances:
            representatives = candidates[np.unique(self.subclusters[candidates], return_index=True)[1]]
            if len(representatives) >= wanted:
                return rng.choice(representatives, wanted, replace=False)
        return np.concatenate([candidates, shuffled[~least]])[:wanted]
