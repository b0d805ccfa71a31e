import torch
from torch import Tensor
from torch.nn.functional import one_hot

from oversquash_ext._data.varmisuse.labels import NUM_CODES
from oversquash_ext._layers.relational.base import SLOPE
from oversquash_ext.experiments._relational.stack import Stack, glorot
from oversquash_ext.experiments.varmisuse._batch import ProgramBatch, relation_counts
from oversquash_ext.experiments.varmisuse._config import VarMisuseConfig

_LABEL_WIDTH = 64


class VarMisuseModel(torch.nn.Module):
    """Encodes each label's characters, runs a relational stack, and scores the candidates."""

    def __init__(self, config: VarMisuseConfig) -> None:
        super().__init__()
        self.encode = torch.nn.Sequential(
            glorot(torch.nn.Conv1d(NUM_CODES, 16, 5)),
            torch.nn.LeakyReLU(SLOPE),
            torch.nn.MaxPool1d(5, stride=1),
            glorot(torch.nn.Conv1d(16, _LABEL_WIDTH, 11)),
            torch.nn.LeakyReLU(SLOPE),
            torch.nn.Flatten(),
        )
        self.score = glorot(torch.nn.Linear(2 * config.width + 1, 1, bias=False))
        self.stack = Stack(config, _LABEL_WIDTH, config.width, relation_counts(config), cell="gru")

    def forward(self, batch: ProgramBatch) -> Tensor:
        """Logits, with the correct candidate's first, and -inf where there is none."""
        weight: Tensor = self.score.weight  # type: ignore[assignment]
        characters = one_hot(batch.characters.long(), NUM_CODES).to(weight.dtype)
        x = self.encode(characters.mT).index_select(0, batch.labels)
        graphs = [batch.edges] * (len(self.stack.layers) - 1) + [batch.last_edges]
        h = self.stack(x, graphs, batch.wanted)
        # Logits of 16 bits would tie. So that equal states do tie, all rows take the same sums.
        with torch.autocast(h.device.type, enabled=False):
            states = h.to(weight.dtype)[batch.scored]
            candidates, slot = torch.broadcast_tensors(states[:, 1:], states[:, :1])
            features = torch.cat([candidates, slot, (candidates * slot).sum(2, keepdim=True)], 2)
            return (features * weight).sum(2).masked_fill(batch.scored[:, 1:] < 0, -torch.inf)
