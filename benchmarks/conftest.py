"""The fixtures that time and judge, and what they add to pytest-benchmark's JSON and output."""

import gc
import os
import pkgutil
import shlex
from importlib.metadata import version

import pytest
import torch

from oversquash_ext import _native
from oversquash_ext._common.measure import TURN_SECONDS, TURNS, peak_bytes

import racing
import workloads
from scorecard import LIMIT_SHARE, MEMORY_SHARE, RATIO, Figure, Scorecard

SCORECARD = pytest.StashKey[Scorecard]()


def pytest_addoption(parser):
    parser.addoption("--rehearse", action="store_true", help="run the GPU's races on the CPU too")


def pytest_configure(config):
    config.stash[SCORECARD] = Scorecard()


def set_up():
    """What makes two runs on one machine unlike."""
    return {
        "torch": str(torch.__version__),
        "torch_geometric": version("torch-geometric"),
        "threads": torch.get_num_threads(),
        "instruction_set": _native.binary.instruction_set(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "data": "real" if workloads.DATA else "generated",
    }


def machine():
    found = set_up()
    text = "{data} graphs, torch {torch}, {threads} threads, {instruction_set}".format(**found)
    return f"{text[0].upper()}{text[1:]}{', ' + found['gpu'] if found['gpu'] else ''}."


def pytest_benchmark_update_machine_info(machine_info):
    machine_info.update(set_up())
    for name in ("hz_actual", "hz_actual_friendly"):  # With them, no two runs would be alike.
        machine_info["cpu"].pop(name, None)


def pytest_benchmark_compare_machine_info(benchmarksession, machine_info, compared_benchmark):
    """pytest-benchmark's own warning prints both machines whole."""
    saved = compared_benchmark["machine_info"]
    for name in set_up():
        if saved.get(name) != machine_info[name]:
            benchmarksession.logger.warning(
                f"Unlike runs: {name} is {machine_info[name]} now, and was {saved.get(name)}."
            )


def pytest_benchmark_update_json(config, output_json):
    output_json["scorecard"] = config.stash[SCORECARD].to_dict()


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_terminal_summary(terminalreporter, config):
    try:
        return (yield)
    finally:  # --benchmark-compare-fail raises.
        if config.stash[SCORECARD].figures:
            for title, text in config.stash[SCORECARD].sections().items():
                if text:
                    terminalreporter.section(title)
                    terminalreporter.line(text)
            terminalreporter.line(f"Medians; means are geometric. {machine()}")


def chosen(config, flag, default):
    """The flag's value only if it was given, since our defaults are not pytest-benchmark's."""
    added = [*config.getini("addopts"), *shlex.split(os.environ.get("PYTEST_ADDOPTS", ""))]
    given = {str(word).partition("=")[0] for word in (*added, *config.invocation_params.args)}
    return config.getoption(flag) if flag in given else default


@pytest.fixture(params=["cpu", *(["cuda"] if torch.cuda.is_available() else [])])
def device(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def stopwatch(benchmark, pytestconfig):
    """Times named entrants in turns, and returns their medians. The first is the benchmark's own.

    `--benchmark-min-rounds` sets the turns, and `--benchmark-max-time` the seconds that each
    entrant gets over all of them. By default each is called once, as suits a whole command.
    """
    workloads.USED.clear()
    # pytest-benchmark would apply these two flags to the first entrant alone.
    clock = pkgutil.resolve_name(pytestconfig.getoption("benchmark_timer"))
    pauses_collector = pytestconfig.getoption("benchmark_disable_gc") and gc.isenabled()
    if pauses_collector:
        gc.disable()

    def run(entrants, device="cpu", turns=1, turn_seconds=0.0):
        turns = chosen(pytestconfig, "--benchmark-min-rounds", turns)
        seconds = float(chosen(pytestconfig, "--benchmark-max-time", turns * turn_seconds))
        medians = racing.run_in_turns(benchmark, entrants, device, turns, seconds, clock)
        is_real = any(own["data"] == "real" for own in workloads.USED.values())
        benchmark.extra_info.update(
            device=device,
            data="real" if is_real else "generated",
            workloads=dict(workloads.USED),
            median_seconds=medians,
            figures=[],
        )
        return medians

    yield run
    if pauses_collector:
        gc.enable()


@pytest.fixture
def report(benchmark, pytestconfig):
    """Records a figure of what was timed, with its target as `at_least` or `at_most`."""

    def add(work, workload, measure, value, **target):
        if benchmark.disabled:
            return None
        figure = Figure(work, workload, benchmark.extra_info["device"], measure, value, **target)
        benchmark.extra_info["figures"].append(figure.to_dict())
        pytestconfig.stash[SCORECARD].figures.append(figure)
        return figure

    return add


@pytest.fixture
def race(benchmark, stopwatch, report, device, record_property, pytestconfig):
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
        turns=TURNS,
    ):
        if same_result:
            for peer in peers.values():
                racing.assert_agree(ours(), peer())
        if benchmark.disabled:
            benchmark(ours)
            return
        benchmark.group = work
        yardsticks = cost.yardsticks(device) if cost else {}
        medians = stopwatch({"ours": ours} | peers | yardsticks, device, turns, TURN_SECONDS)
        seconds, peer = medians["ours"], min(peers, key=medians.get)
        target = (cuda if device == "cuda" else cpu) or racing.Target()
        least = target.named.get(workload, target.each)
        ratio = report(work, workload, RATIO, medians[peer] / seconds, at_least=least)

        limit = set_by = limit_share = memory_share = None
        if cost:
            limit, set_by = cost.limit(medians, device)
            limit_share, least_share = limit / seconds, cost.target if device == "cpu" else None
            report(work, workload, LIMIT_SHARE, limit_share, at_least=least_share)
        if weigh:
            own, theirs = (peak_bytes(step, torch.device(device)) for step in (ours, peers[peer]))
            report(work, workload, "peak MB", own / 1e6)
            report(
                work, workload, MEMORY_SHARE, memory_share := own / theirs, at_most=target.memory
            )
        benchmark.extra_info.update(
            work=work,
            workload=workload,
            seconds=seconds,
            peer=peer,
            peer_seconds=medians[peer],
            ratio=ratio.value,
            target=least,
            verdict=ratio.verdict,
            target_of_the_mean=target.mean,
            limit_seconds=limit,
            limit_set_by=set_by,
            limit_share=limit_share,
            memory_share=memory_share,
        )
        pytestconfig.stash[SCORECARD].races.append(benchmark.extra_info)
        record_property("race", {**benchmark.extra_info, "machine": machine()})

    return run
