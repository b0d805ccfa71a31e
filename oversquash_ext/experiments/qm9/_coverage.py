from collections.abc import Iterable

import torch

from oversquash_ext._common import Record
from oversquash_ext._data.qm9.molecules import Molecules


def coverage(splits: Iterable[Molecules]) -> Record:
    """The share of molecules in which so many layers let each atom hear every other."""
    diameters = torch.cat([molecules.diameters() for molecules in splits]).double()
    finite = diameters[diameters.isfinite()]
    has_any = len(finite) > 0
    return {
        "molecules": len(diameters),
        "disconnected": len(diameters) - len(finite),
        "mean_diameter": finite.mean().item() if has_any else None,
        "diameter_std": finite.std(correction=0).item() if has_any else None,
        "covered": [
            {"depth": depth, "share": (diameters <= depth).double().mean().item()}
            for depth in range(1, int(finite.max()) + 1 if has_any else 1)
        ],
    }
