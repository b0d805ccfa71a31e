from collections.abc import Iterable

from torch import Tensor
from torch.nn.functional import cross_entropy


def classification_sums(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    return {
        "loss": cross_entropy(logits, labels, reduction="sum"),
        "accuracy": (logits.argmax(1) == labels).sum(),
    }


def means(prefix: str, batches: Iterable[dict[str, Tensor]], examples: int) -> dict[str, float]:
    sums = list(batches)
    return {
        f"{prefix}_{key}": sum(batch[key].item() for batch in sums) / examples for key in sums[0]
    }
