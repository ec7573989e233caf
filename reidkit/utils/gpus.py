"""Choosing the device, and saying why a GPU cannot be used."""

import functools
import logging
import os
import re
import shutil
import warnings

import torch

from reidkit.errors import UsageError, suggest
from reidkit.utils.distributed import is_launched

logger = logging.getLogger(__name__)

OTHER_BUILDS = "https://pytorch.org/get-started/locally lists torch's builds"


def select_device(name: str) -> torch.device:
    """Return the named device. `auto` is a GPU that works, or else the CPU, with a warning if a GPU goes unused."""
    if name == "cpu":
        return torch.device("cpu")
    gpus, faults = survey()
    if name == "auto" and not gpus:
        for fault in faults.values():
            _warn_once(f"{fault} Until then reidkit runs on the CPU. device=cpu silences this.")
        return torch.device("cpu")
    if gpus and is_launched() and (processes := int(os.environ.get("LOCAL_WORLD_SIZE", 1))) > 1:
        if name not in ("auto", "cuda") or processes > len(gpus):
            raise UsageError(
                f"Each of the {processes} processes here needs its own GPU, and there are {len(gpus)}. "
                "Leave device at auto, and choose the GPUs with CUDA_VISIBLE_DEVICES."
            )
        return torch.device(gpus[int(os.environ["LOCAL_RANK"])])
    if name in ("auto", "cuda") and gpus:
        return torch.device(current if (current := f"cuda:{torch.cuda.current_device()}") in gpus else gpus[0])
    if name in gpus:
        return torch.device(name)
    if name.startswith("cuda") and (name in faults or (faults and not gpus)):
        raise UsageError(faults.get(name) or min(faults.values()))
    advice = "reidkit does not use Apple's GPU." if name == "mps" else suggest(name, ["auto", "cpu", *gpus])
    raise UsageError(f"This machine has no device '{name}' to run on. {advice}")


def survey() -> tuple[list[str], dict[str, str]]:
    """Return the GPUs that work, and by name the cause and the cure for any that do not."""
    with warnings.catch_warnings(action="ignore"):  # torch's own, of which ours are the short form.
        if not torch.cuda.is_available():
            return [], {"cuda": fault} if (fault := _why_no_cuda()) else {}
        found = {f"cuda:{index}": _why_no_kernels(index) for index in range(torch.cuda.device_count())}
    return [name for name in found if not found[name]], {name: fault for name, fault in found.items() if fault}


def _why_no_cuda() -> str | None:
    if not torch.backends.cuda.is_built() and shutil.which("nvidia-smi"):
        return f"This machine has NVIDIA's driver, and this torch is built for the CPU alone. {OTHER_BUILDS}."
    # The count comes from the driver's management library, which works even when CUDA cannot start.
    if torch.cuda.device_count():
        try:
            torch.cuda.init()
        except RuntimeError as error:
            return (
                f"There is a GPU, but CUDA {torch.version.cuda} cannot start: {str(error).split('. ')[0].rstrip('.')}. "
                f"Update NVIDIA's driver, or install torch for the CUDA version that nvidia-smi shows. {OTHER_BUILDS}."
            )
    return None


def _why_no_kernels(index: int) -> str | None:
    """Machine code (sm) serves later minor versions of its architecture, and PTX (compute) serves all later ones."""
    capability = torch.cuda.get_device_capability(index)
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    versions = [(kind, (int(major), int(minor))) for kind, major, minor in built]
    if not versions or any(
        each <= capability and (kind != "sm" or each[0] == capability[0]) for kind, each in versions
    ):
        return None
    cure = "CUDA 12.6" if capability < (7, 5) else "a newer CUDA"
    return (
        f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(index)}, whose compute "
        f"capability is {capability[0]}.{capability[1]}. Install torch for {cure}: {OTHER_BUILDS}."
    )


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning("%s", message)
