"""What a combination of parts changes in a method's meaning."""

from collections.abc import Iterator
from dataclasses import asdict

from reidkit.assigners import TrueAssigner
from reidkit.config import Experiment
from reidkit.labeling import LabelReader
from reidkit.training import Procedure, TrainedLabeler

TRAINING_ONLY = ("bn_group_size", "neck_deviation")
"""The options of an architecture that do not change what given weights compute."""


def notes_on(experiment: Experiment) -> Iterator[str]:
    """Say in sentences where the run will differ from what its recipe or its method's paper describes."""
    if experiment.dropped:
        yield f"A change of name dropped these settings of the recipe: {', '.join(experiment.dropped)}."
    first, second, needs = experiment.labeler_procedure, experiment.method, experiment.needs
    if first is None or not isinstance(second, Procedure):
        return
    method, labeler, assigner = (
        f"{key}.name={experiment.config[key].name}" for key in ("method", "labeler", "assigner")
    )
    trained, true_links = isinstance(first, TrainedLabeler), isinstance(experiment.assigner, TrueAssigner)
    if needs.relabels and (trained or (true_links and not isinstance(experiment.labeler, LabelReader))):
        yield (
            f"{method} usually clusters each modality again every epoch. Under "
            f"{labeler if trained else assigner} it keeps the first stage's pseudo-labels."
        )
    before, after = asdict(first.model), asdict(second.model)
    changed = [key for key in before if before[key] != after[key] and key not in TRAINING_ONLY]
    if needs.labeler_weights and changed:
        changes = ", ".join(f"{key} goes from {before[key]} to {after[key]}" for key in changed)
        yield (
            f"{method} continues the network of {labeler} in another architecture: {changes}. "
            f"Setting a key such as model.{changed[0]} makes it the same in both stages."
        )
