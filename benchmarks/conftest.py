import dataclasses

import pytest
import torch

from oversquash_ext import _native
from oversquash_ext._common.measure import peak_bytes
from oversquash_ext._common.output import table

import racing
import workloads

RESULTS, NOTES = [], []


def pytest_addoption(parser):
    parser.addoption("--rehearse", action="store_true", help="run the GPU's races on the CPU too")


def machine():
    card = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    return (
        f"{'Real' if workloads.DATA else 'Generated'} graphs, torch {torch.__version__}, "
        f"{torch.get_num_threads()} threads, {_native.binary.instruction_set()}{card}."
    )


@pytest.fixture(params=["cpu", *(["cuda"] if torch.cuda.is_available() else [])])
def device(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def race(benchmark, device, record_property):
    """Races `ours` against named peers, and against the limit that a `cost` sets.

    The targets are for the CPU and for a GPU. To `weigh` is to compare the peaks of memory too.
    """

    def run(
        work,
        workload,
        ours,
        peers,
        *,
        cost=None,
        cpu=None,
        cuda=None,
        same_result=True,
        weigh=False,
        turns=racing.TURNS,
    ):
        if same_result:
            for peer in peers.values():
                racing.assert_agree(ours(), peer())
        if benchmark.disabled:
            return benchmark(ours)
        benchmark.group = work
        yardsticks = cost.yardsticks(device) if cost else {}
        seconds, medians = racing.run_in_turns(benchmark, ours, peers | yardsticks, device, turns)
        peer = min(peers, key=medians.get)
        target = (cuda if device == "cuda" else cpu) or racing.Target()
        limit = cost and racing.Limit(
            *cost.limit(medians, device), cost.target if device == "cpu" else None
        )
        share = None
        if weigh:
            own, theirs = (peak_bytes(step, torch.device(device)) for step in (ours, peers[peer]))
            share = own / theirs
        RESULTS.append(
            racing.Result(
                work, workload, device, seconds, peer, medians[peer], target, limit, share
            )
        )
        record_property("race", {**dataclasses.asdict(RESULTS[-1]), "machine": machine()})

    return run


@pytest.fixture
def note():
    """Adds a line below the table."""
    return NOTES.append


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_terminal_summary(terminalreporter):
    yield
    if not RESULTS and not NOTES:
        return
    terminalreporter.section("speed beside the peers")
    terminalreporter.line(table(racing.summary(RESULTS)))
    for line in NOTES:
        terminalreporter.line(line)
    terminalreporter.line(f"Medians; means are geometric. {machine()}")
