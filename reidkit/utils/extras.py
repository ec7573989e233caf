"""Optional dependencies, imported only when they are asked for."""

import importlib
from typing import Any

from reidkit.errors import UsageError


def import_extra(module: str, extras: str) -> Any:
    try:
        return importlib.import_module(module)
    except (ImportError, RuntimeError) as error:  # faiss raises the second when its CUDA libraries do not load.
        raise UsageError(f"{module} cannot be imported: {error}. Install {extras}.") from None


def import_faiss() -> Any:
    return import_extra("faiss", "either faiss-cpu or faiss-gpu")
