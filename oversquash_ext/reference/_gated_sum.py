from torch import Tensor

from oversquash_ext.graph._two_sets import PairEnds
from oversquash_ext.reference._listing import list_pairs
from oversquash_ext.reference._scatter import sum_rows


def gated_sum(
    own: Tensor, far: Tensor, value: Tensor, by_slope: bool, self_pairs: bool, graphs: PairEnds
) -> Tensor:
    """Σⱼ sigmoid(ownᵢ + farⱼ) valueⱼ. It lists every pair, in [pairs, channels] memory."""
    source, target = list_pairs(graphs, self_pairs, own.size(1), None)
    z = own[target] + far[source]
    gate = z.sigmoid() * (-z).sigmoid() if by_slope else z.sigmoid()
    return sum_rows(gate * value[source], target, own.size(0))
