"""Confidence intervals over identities."""

import numpy as np

DRAWS = 2000


def identity_interval(values: np.ndarray, identities: np.ndarray) -> list[float]:
    """Return a 95% interval for the mean of (queries,) values from 0 to 1, given each query's identity.

    One person's queries succeed or fail together, so people are resampled and not images. This is the Bayesian
    bootstrap (Rubin, 1981) with half a person who always fails and half a person who never does. With one query a
    person that is Jeffreys' interval, so a perfect score on a few people does not come with an interval of no width.
    """
    people = np.unique(identities, return_inverse=True)[1]
    usual = len(values) / (people.max() + 1)
    sums, counts = np.append(np.bincount(people, values), [0, usual]), np.append(np.bincount(people), [usual, usual])
    shapes, rng = np.append(np.ones(len(sums) - 2), [0.5, 0.5]), np.random.default_rng(0)
    draws = (rng.standard_gamma(shapes, (100, len(shapes))) for _ in range(DRAWS // 100))
    low, high = np.quantile(np.concatenate([each @ sums / (each @ counts) for each in draws]), [0.025, 0.975])
    return [float(min(low, values.mean())), float(max(high, values.mean()))]
