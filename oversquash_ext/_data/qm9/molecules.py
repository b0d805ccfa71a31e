"""Molecules as a few packed tensors, from which a batch is cut without a loop."""

from typing import NamedTuple

import torch
from torch import Tensor

from oversquash_ext._data.copies import copy_groups
from oversquash_ext._data.packed import offsets, runs
from oversquash_ext.graph import Adjacency, Complete
from oversquash_ext.graph._csr import group_unchecked
from oversquash_ext.graph._transfers import upload
from oversquash_ext.ops import aggregate
from oversquash_ext.ops._pool import pool

RELATIONS = 5  # Self loops, then the four kinds of bond.
FEATURES = 15
# Chemical accuracy, in the standardised units of the files, whose order this is.
CHEMICAL_ACCURACY = {
    "mu": 0.066513725,
    "alpha": 0.012235489,
    "HOMO": 0.071939046,
    "LUMO": 0.033730778,
    "gap": 0.033486113,
    "R2": 0.004278493,
    "ZPVE": 0.001330901,
    "U0": 0.004165489,
    "U": 0.004128926,
    "H": 0.00409976,
    "G": 0.004527465,
    "Cv": 0.012292586,
    "Omega": 0.037467458,
}
TARGETS = tuple(CHEMICAL_ACCURACY)


class MoleculeBatch(NamedTuple):
    x: Tensor
    edges: Adjacency
    pairs: Complete
    targets: Tensor


class Molecules(NamedTuple):
    """A set of molecules. Only `x` and `bonds` move to a GPU, so the host knows the sizes."""

    x: Tensor  # [atoms, FEATURES], molecule after molecule.
    bonds: Tensor  # [bonds, 3]: atom, kind, atom, with atoms numbered within their molecule.
    targets: Tensor
    atom_ptr: Tensor
    bond_ptr: Tensor

    @property
    def sizes(self) -> Tensor:
        return self.atom_ptr.diff()

    def to(self, device: torch.device) -> "Molecules":
        return self._replace(x=self.x.to(device), bonds=self.bonds.to(device))

    def select(self, numbers: Tensor) -> "Molecules":
        parts, ptrs = [], []
        for rows, ptr in ((self.x, self.atom_ptr), (self.bonds, self.bond_ptr)):
            starts = ptr[numbers]
            counts = ptr[numbers + 1] - starts
            parts.append(rows.index_select(0, runs(starts, counts, rows.device)[0]))
            ptrs.append(offsets(counts))
        return Molecules(parts[0], parts[1], self.targets[numbers], ptrs[0], ptrs[1])

    def as_batch(self) -> MoleculeBatch:
        """Builds the graph, with each bond in both directions and a loop on each atom."""
        first, kind, second = self.bonds.long().unbind(1)
        device, count, sizes = self.x.device, len(self.x), self.sizes
        per_molecule = torch.stack([self.atom_ptr[:-1], self.bond_ptr.diff(), sizes])
        starts, bonds, atoms_of_each = upload(per_molecule, device)
        ends = torch.stack([first, second]) + starts.repeat_interleave(bonds, output_size=len(kind))
        atoms = torch.arange(count, device=device)
        edge_index = torch.cat([atoms.expand(2, -1), ends, ends.flip(0)], 1)
        types = group_unchecked(torch.cat([torch.zeros_like(atoms), kind, kind]), RELATIONS)
        return MoleculeBatch(
            self.x,
            Adjacency._unchecked(edge_index, count, count, types),
            Complete._unchecked(torch.repeat_interleave(atoms_of_each, output_size=count), sizes),
            upload(self.targets, device),
        )

    def diameters(self) -> Tensor:
        """Each molecule's diameter in bonds, which is infinite if it has several pieces."""
        sizes, found = self.sizes, torch.empty(len(self.targets))
        # Like sizes go together, or one large molecule would make every batch tiny.
        scales = sizes.float().log2().floor()
        for scale in scales.unique():
            numbers = (scales == scale).nonzero().squeeze(1)
            for part in numbers.split(max(2**20 // int(sizes[numbers].max()) ** 2, 1)):
                found[part] = _diameters(self.select(part))
        return found


def groups_of(splits: dict[str, Molecules]) -> dict[str, Tensor]:
    """A number for each molecule of each split, which copies share."""
    parts = [(own.x, own.bonds, own.sizes, own.bond_ptr.diff()) for own in splits.values()]
    x, bonds, sizes, counts = (torch.cat(list(part)) for part in zip(*parts, strict=True))
    ends = bonds[:, ::2].T + offsets(sizes)[:-1].repeat_interleave(counts)
    groups = copy_groups(torch.cat([ends, ends.flip(0)], 1), sizes, x, bonds[:, 1].repeat(2))
    lengths = [len(own.targets) for own in splits.values()]
    return dict(zip(splits, groups.split(lengths), strict=True))


def _diameters(molecules: Molecules) -> Tensor:
    """Searches from all atoms at once: column k says who has heard from each one's atom k."""
    batch, sizes = molecules.as_batch(), molecules.sizes
    positions = torch.arange(len(batch.x)) - molecules.atom_ptr[batch.pairs.batch]
    heard = torch.nn.functional.one_hot(positions).float()
    diameters, before = torch.zeros(len(sizes)), torch.zeros(len(sizes))
    while True:
        reached = pool(heard.sum(1, keepdim=True), batch.pairs._graphs, "sum").squeeze(1)
        if torch.equal(reached, before):
            return diameters.masked_fill(reached < sizes**2, torch.inf)
        diameters += reached < sizes**2
        heard, before = aggregate(heard, batch.edges, "max"), reached
