"""Open-set identification: finding the right person while turning strangers away."""

import math

import numpy as np

FALSE_ALARMS = (0.01, 0.1)


def found_at(rate: float, right: np.ndarray, best: np.ndarray, strangers: np.ndarray) -> float:
    """Return the detection and identification rate at a rate of false alarms (Phillips, Grother and Micheals, 2011).

    `right` (queries,) says whether a query's best match is its own person, and `best` holds that match's distance.
    `strangers` holds the best match's distance in searches for people whom the gallery lacks. A match is accepted if it
    is nearer than a threshold, which is the widest one that accepts at most `rate` of the strangers.
    """
    allowed = math.floor(round(rate * len(strangers), 6))
    threshold = np.partition(np.append(strangers, np.inf), allowed)[allowed]
    return float((right & (best < threshold)).mean())
