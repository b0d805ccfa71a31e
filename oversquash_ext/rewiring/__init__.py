"""Adds edges that ease over-squashing, as a relation of their own.

The functions take tensors, and the classes are PyG transforms. Both run on the CPU, ignore
weights, and leave torch's random state alone. No new edge repeats an old one. A graph gets the same
edges alone as in any batch, and a function is far faster on a whole data set in one call.
"""

from oversquash_ext.rewiring._expander import expander
from oversquash_ext.rewiring._fosr import fosr
from oversquash_ext.rewiring._rewired import Rewired
from oversquash_ext.rewiring._sdrf import sdrf
from oversquash_ext.rewiring._transforms import SDRF, Expander, FoSR

__all__ = ["SDRF", "Expander", "FoSR", "Rewired", "expander", "fosr", "sdrf"]
