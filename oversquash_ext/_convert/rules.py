"""The ops of torch that lazy edges answer without being made real."""

from oversquash_ext._convert.lazy_edges.tensor import Rules

# There are none, so the first op that reads a value lists the pairs.
RULES: Rules = {}
