"""The two counting arguments of Alon & Yahav, for a full tree."""

import math

from oversquash_ext._topology.graph import count_of

MAX_LEAVES = 2**40  # Beyond this, a double no longer pins the logarithm down to a bit.
_EXACT_LEAVES = 2**12


def leaf_share(depth: int, *, arity: int = 2) -> float:
    """Gives the weight of one leaf in the root after `depth` rounds of GCN's propagation.

    Only the direct walk is short enough, and each of its edges weighs 1 / √(dᵤ dᵥ).

    Args:
        depth: hops from a leaf to the root.
        arity: the children of each inner node.

    Returns:
        That entry of Â^depth, on an undirected full tree with self loops.

    Examples:
        >>> [round(ox.diagnostics.leaf_share(depth), 4) for depth in range(2, 6)]
        [0.1021, 0.0255, 0.0064, 0.0016]
    """
    depth, arity = count_of(depth, "depth"), count_of(arity, "arity", 1)
    if depth == 0:
        return 1.0
    root, inner, leaf = arity + 1, arity + 2, 2
    return (root * leaf) ** -0.5 * float(inner) ** (1 - depth)


def min_hidden_size(depth: int, *, arity: int = 2, bits: int = 32) -> int:
    """Gives the least width that can tell all labellings of a full tree's leaves apart.

    With L leaves and I inner nodes, that is the paper's Eq. 4: 2^(bits d) > L! / (arity!)^I. The
    paper writes L − 1 for I, which holds for binary trees only; we use (L − 1) / (arity − 1).

    Args:
        depth: hops from a leaf to the root. There may be at most 2⁴⁰ leaves.
        arity: the children of each inner node.
        bits: in each number of the hidden vector.

    Returns:
        The least such d.

    Examples:
        >>> [ox.diagnostics.min_hidden_size(depth) for depth in range(4, 10)]
        [1, 3, 8, 19, 45, 106]
    """
    depth, arity = count_of(depth, "depth"), count_of(arity, "arity", 2)
    bits = count_of(bits, "bits", 1)
    if depth * math.log2(arity) > math.log2(MAX_LEAVES):
        raise ValueError(f"the tree has {arity}^{depth} leaves, and the limit is 2^40")
    leaves = arity**depth
    inner = (leaves - 1) // (arity - 1)
    if max(leaves, arity) <= _EXACT_LEAVES:
        needed = (math.factorial(leaves) // math.factorial(arity) ** inner).bit_length()
    else:
        needed = int((math.lgamma(leaves + 1) - inner * math.lgamma(arity + 1)) / math.log(2)) + 1
    return -(-needed // bits)
