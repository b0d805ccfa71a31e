"""benchmarks/publish.py, on a made-up run."""

import json
import shutil

import pytest

import publish

MACHINE = {"data": "real", "cpu": {}, "instruction_set": "avx2", "threads": 2, "torch": "2.13"}


def race(work, workload, ratio, share=None, device="cpu"):
    found = {"work": work, "workload": workload, "ratio": ratio, "limit_share": share}
    return {"extra_info": found | {"device": device}}


EVERY_RACE = [race(work, "molecules", 4) for rows in publish.PANELS.values() for work in rows]


@pytest.fixture
def page(tmp_path):
    return shutil.copy(publish.DOCS / "performance.md", tmp_path / "performance.md")


def run(page, *runs):
    paths = [page.parent / f"{number}.json" for number in range(len(runs))]
    for path, (machine, races) in zip(paths, runs, strict=True):
        path.write_text(json.dumps({"machine_info": machine, "benchmarks": races}))
    publish.main([*map(str, paths), "--docs", str(page.parent)])


def test_a_run_reaches_the_tables_and_the_plot(page):
    before = page.read_text(encoding="utf-8")
    later = [
        race("aggregate forward", "molecules", 0.5, 0.25),
        race("aggregate forward", "hubs", 123.4, 0.5),
        race("aggregate forward", "hubs", 7, device="cuda"),
        race("32 molecules of width 32, edges", "GraphConv", 0.25),
        {"extra_info": {"device": "cpu"}},
    ]
    run(page, (MACHINE, EVERY_RACE), (MACHINE, later))
    after = page.read_text(encoding="utf-8")
    assert "| `embedding_bag` | **0.50** (25%) |  |  | 123 (50%) |" in after
    assert "| PyG | 1.00 | **0.25**, `GraphConv` | 1 of 2 |" in after
    assert "avx2, 2 threads, torch 2.13." in after
    assert after.startswith(before.partition("<!-- machine -->")[0])
    assert after.endswith(before.partition("<!-- end small batch -->")[2])
    assert (page.parent / "ratios.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("runs", "complaint"),
    [
        ([(MACHINE, EVERY_RACE[1:])], "lacks these races: FA GCNConv / n² edges"),
        ([(MACHINE, EVERY_RACE), (MACHINE | {"threads": 1}, [])], "differ in their machine_info"),
    ],
)
def test_a_partial_or_mixed_run_changes_nothing(page, runs, complaint):
    before = page.read_bytes()
    with pytest.raises(SystemExit, match=complaint):
        run(page, *runs)
    assert page.read_bytes() == before
    assert not (page.parent / "ratios.png").exists()
