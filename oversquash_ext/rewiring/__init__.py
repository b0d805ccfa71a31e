"""Adds edges that ease over-squashing, as a relation of their own."""

from oversquash_ext.rewiring._expander import expander
from oversquash_ext.rewiring._fosr import fosr
from oversquash_ext.rewiring._rewired import Rewired
from oversquash_ext.rewiring._sdrf import sdrf
from oversquash_ext.rewiring._transforms import SDRF, Expander, FoSR

__all__ = ["SDRF", "Expander", "FoSR", "Rewired", "expander", "fosr", "sdrf"]
