"""The ops from several Python threads, and from forked workers."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

import oversquash_ext as ox

from support import assert_equal, each_op, shuffled_batch, with_gradients

NODES = 1500


def problem(seed):
    """Large enough to start threads, with hubs. Its indices, then its features."""
    torch.manual_seed(seed)
    edges = (torch.rand(2, 20_000) ** 4 * NODES).long()
    return edges, shuffled_batch([300, *[40] * 30]), torch.randn(NODES, 2, 48)


def graphs_of(edges, batch):
    return ox.Adjacency(edges, NODES), ox.Complete(batch), ox.Complete(batch, self_pairs=False)


def forward_and_backward(x, graphs):
    return [with_gradients(op, [x], x)[0] for op in each_op(graphs)]


@pytest.mark.parametrize("shares_graphs", [True, False])
def test_python_threads_get_the_results_of_one(device, set_threads, shares_graphs):
    set_threads(2)
    problems = [[part.to(device) for part in problem(seed)] for seed in range(3)]
    shared, start = graphs_of(*problems[0][:2]), threading.Barrier(len(problems))

    def solve(edges, batch, x):
        return forward_and_backward(x, shared if shares_graphs else graphs_of(edges, batch))

    def solve_together(problem):
        start.wait()
        return solve(*problem)

    with ThreadPoolExecutor(len(problems)) as threads:
        together = list(threads.map(solve_together, problems))
    torch.testing.assert_close(together, [solve(*one) for one in problems], rtol=0, atol=0)


def test_a_refusal_in_one_thread_leaves_the_others_alone(set_threads):
    set_threads(2)
    edges, _, x = problem(0)
    sound, corrupt = ox.Adjacency(edges, NODES), ox.Adjacency(edges, NODES)
    corrupt._csr.sources[-1] = NODES
    with ThreadPoolExecutor(4) as threads:
        calls = [threads.submit(ox.ops.aggregate, x, graph) for graph in [sound, corrupt] * 20]
    expected = ox.ops.aggregate(x, sound)
    for good, bad in zip(calls[::2], calls[1::2], strict=True):
        assert_equal(good.result(), expected)
        assert "corrupt" in str(bad.exception())


def prepare(problem):
    *indices, x = problem
    graphs = graphs_of(*indices)
    return graphs, [op(x) for op in each_op(graphs)]


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*(use of fork|worker processes in total)")
def test_forked_workers_run_ops_and_send_graphs_after_the_parent_has_used_threads(set_threads):
    set_threads(2)
    problems = [problem(seed) for seed in range(2)]
    expected = [prepare(problem)[1] for problem in problems]
    loader = DataLoader(
        problems,
        batch_size=None,
        collate_fn=prepare,
        num_workers=2,
        multiprocessing_context="fork",
        timeout=600,  # A worker that waits for its parent's threads would wait for ever.
    )
    for (graphs, results), (*_, x), wanted in zip(loader, problems, expected, strict=True):
        torch.testing.assert_close(results, wanted, rtol=0, atol=0)
        torch.testing.assert_close([op(x) for op in each_op(graphs)], wanted, rtol=0, atol=0)
