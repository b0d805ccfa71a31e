import pytest

from every_op import CASES, Case


@pytest.fixture(params=CASES)
def case(request, device):
    """Each differentiable op, on each kind of graph that it takes."""
    return Case(request.param, device)
