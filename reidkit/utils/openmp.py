"""How long torch's threads wait for each other before they sleep."""

import os

BRIEF_SPINNING = {"GOMP_SPINCOUNT": "3000", "KMP_BLOCKTIME": "1"}
"""For GNU's OpenMP in spins, and for LLVM's and Intel's in milliseconds. Their own are 300,000 and 200."""


def spin_briefly() -> None:
    """A thread that spins on a busy machine holds the core that its partner needs. The user's settings stand.

    OpenMP reads these as torch loads, so this must come first.
    """
    # Either variable would override a policy.
    if "OMP_WAIT_POLICY" not in os.environ:
        for name, value in BRIEF_SPINNING.items():
            os.environ.setdefault(name, value)
