"""Optional dependencies, imported only when they are asked for."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

from reidkit.errors import UsageError


def import_extra(module: str, extras: str) -> Any:
    try:
        return importlib.import_module(module)
    except (ImportError, RuntimeError) as error:  # faiss raises the second when its CUDA libraries do not load.
        raise UsageError(f"{module} cannot be imported: {error}. Install {extras}.") from None


def import_faiss() -> Any:
    clashes = sys.platform == "darwin" and _bundles_openmp("faiss")
    if clashes and os.environ.get("KMP_DUPLICATE_LIB_OK", "").upper() != "TRUE":
        # The clash aborts the process, so it cannot be tried and caught.
        raise UsageError(
            "On macOS this build of faiss brings its own OpenMP (libomp.dylib), and two of those in one process crash "
            "it: torch has loaded one already. Use the backend exact, or install both pytorch and faiss-cpu from "
            "conda-forge, where they share one. To risk it, with faiss on one thread, set KMP_DUPLICATE_LIB_OK=TRUE."
        )
    faiss = import_extra("faiss", "either faiss-cpu or faiss-gpu")
    if clashes:
        faiss.omp_set_num_threads(1)
    return faiss


def _bundles_openmp(package: str) -> bool:
    spec = importlib.util.find_spec(package)
    return bool(spec and spec.origin and any(Path(spec.origin).parent.glob(".dylibs/libomp*.dylib")))
