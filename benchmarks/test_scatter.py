from functools import partial

import pytest

import oversquash_ext as ox

import workloads
from limits import Cost, traffic
from racing import Target, forward_and_backward


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("name", workloads.SPARSE)
def test_unsorted_sum_with_all_preparation(race, device, name, backward):
    data = workloads.load(name, device)
    index = data.edge_index[1]
    src = data.features(len(index), data.width)

    def step(function):
        return forward_and_backward(function, [src]) if backward else partial(function, src)

    ours = step(lambda src: ox.ops.scatter_sum(src, index, 0, dim_size=data.nodes))
    peer = step(lambda src: src.new_zeros(data.nodes, data.width).index_add_(0, index, src))
    work = "scatter_sum" if backward else "scatter_sum forward"
    cost = Cost(traffic([src], data.features(), 2 * len(index), backward=backward, linear=True))
    race(work, name, ours, {"index_add_": peer}, cost=cost, cpu=Target(mean=2))
