"""A checkpoint of other ReID code, as a model file."""

import logging
from pathlib import Path

from reidkit.errors import UsageError
from reidkit.inference import Model
from reidkit.models.converters import Converted, Settings, convert_checkpoint
from reidkit.registry import Registry
from reidkit.utils.files import require_suffix

logger = logging.getLogger(__name__)


def convert(checkpoint: Path, output: Path, given: Settings = Settings()) -> Converted:
    """Do what `reidkit convert` does."""
    require_suffix(output, ".safetensors")
    if output.exists():
        raise UsageError(f"{output} already exists. Choose another --output.")
    converted = convert_checkpoint(checkpoint, given, Registry.discover())
    Model(converted.encoder, converted.backbone, converted.preprocessing, bool(converted.settings.mirror)).save(output)
    if converted.project.caveat:
        logger.warning(converted.project.caveat)
    return converted
