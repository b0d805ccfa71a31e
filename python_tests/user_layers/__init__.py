"""Graph layers in the styles that people write them, with no thought for what can be rewritten.

`HELD_OUT` shows how the rules do on layers that they were not tuned for, so tune on `LAYERS` only.
"""

from . import (
    equivariant,
    held_out,
    long_range,
    molecules,
    node_classification,
    point_clouds,
    simulators,
    transformers,
)
from .cases import Case, Model, Problem, explicit_pairs, make_problem, tiny_problem

__all__ = ["HELD_OUT", "LAYERS", "Case", "Model", "Problem"]
__all__ += ["explicit_pairs", "make_problem", "tiny_problem"]

_FIELDS = [node_classification, molecules, equivariant, long_range, transformers, simulators]
LAYERS = {name: case for field in [*_FIELDS, point_clouds] for name, case in field.CASES.items()}
HELD_OUT = held_out.CASES
