"""The identity classifier, with the two losses that usually train it."""

from torch import Tensor, nn

from reidkit.training import LossTerms


class Classifier(nn.Linear):
    """Maps (N, width) embeddings after the BNNeck to (N, classes) logits, with no bias.

    It is the head of Luo et al., Bag of Tricks, CVPR Workshops 2019.
    """

    def __init__(self, width: int, classes: int) -> None:
        super().__init__(width, classes, bias=False)
        nn.init.normal_(self.weight, std=0.001)

    @staticmethod
    def losses(
        terms: LossTerms, logits: Tensor, pooled: Tensor, labels: Tensor, prefix: str = "", shares: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Compute the term `identity` on the logits, and the term `metric` on the features before the BNNeck.

        Both names take the `prefix`. Soft targets, as (N, classes) `shares`, replace the labels of the first.
        """
        identity, metric = f"{prefix}identity", f"{prefix}metric"
        return {
            identity: terms[identity](logits, labels if shares is None else shares),
            metric: terms[metric](pooled, labels),
        }
