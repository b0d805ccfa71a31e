"""What torch's functions do to a lazy matrix. Without a rule, they get the real one."""

from oversquash_ext._convert.padded.rules import entries, products, views
from oversquash_ext._convert.padded.rules.common import RULES
from oversquash_ext._convert.padded.rules.diagonals import WatchingDiagonals

__all__ = ["RULES", "WatchingDiagonals", "entries", "products", "views"]
