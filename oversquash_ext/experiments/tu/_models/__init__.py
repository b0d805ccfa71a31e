"""Errica et al.'s models, with the layers of PyG 1.4. Each maps a `GraphBatch` to logits.

DiffPool also returns a loss of its own.
"""

from torch.nn import Module

from oversquash_ext._data.tu.dataset import Dataset
from oversquash_ext.experiments.tu._config import Point
from oversquash_ext.experiments.tu._models.dgcnn import DGCNN, nodes_kept
from oversquash_ext.experiments.tu._models.diffpool import DiffPool
from oversquash_ext.experiments.tu._models.gin import GIN
from oversquash_ext.experiments.tu._models.nostruct import DeepSets, Fingerprint
from oversquash_ext.experiments.tu._models.sage import SAGE


def build_model(name: str, fa: bool, point: Point, data: Dataset) -> Module:
    features, sizes, width = data.graphs.x.size(1), data.graphs.sizes, point.width
    shape = (features, data.classes, width)
    match name, point:
        case "gin", Point(layers=int(n), train_eps=bool(eps), pooling=str(pooling)):
            return GIN(*shape, n, fa, eps, pooling, point.dropout or 0)
        case "sage", Point(layers=int(n), aggregation=str(aggregation)):
            return SAGE(*shape, n, fa, aggregation)
        case "dgcnn", Point(layers=int(n), quantile=float(quantile)):
            return DGCNN(*shape, n, fa, nodes_kept(sizes, quantile))
        case "diffpool", Point(layers=int(n)):
            return DiffPool(*shape, n, fa, int(sizes.max()))
        case "nostruct", _ if data.has_attributes:
            return DeepSets(*shape)
        case "nostruct", _:
            return Fingerprint(*shape, logit_relu=point.logit_relu is not False)
    raise ValueError(f"{point} does not describe {name}")
