"""Runs the kernels' tests under ASan and UBSan: on the simulated CUDA kernels, and on the CPU's."""

import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig

import pybind11
import pytest
from filelock import FileLock

from oversquash_ext import _native

from support import ROOT

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(
        (sys.platform, platform.machine()) != ("linux", "x86_64") or not shutil.which("g++"),
        reason="the simulator needs g++ on x86-64 Linux",
    ),
]

INSTRUCTION_SETS = _native.binary.build_info()["instruction_sets"]
SANITIZERS = {
    # Fresh memory is filled with NaN, so that an output which is never written shows.
    "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:"
    "malloc_fill_byte=255:max_malloc_fill_size=16777216",
    "UBSAN_OPTIONS": "print_stacktrace=1",
}


def run(*command, **variables):
    path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    return subprocess.run(
        command,
        env={**os.environ, "PATH": path, "OVERSQUASH_ISA": "", **SANITIZERS, **variables},
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.fixture(scope="module")
def built():
    folder = ROOT / "build" / f"simulator-{sys.implementation.cache_tag}"
    configure = [
        *("-S", ROOT / "python_tests" / "simulator", "-B", folder, "-G", "Ninja"),
        "-DCMAKE_CXX_COMPILER=g++",
        f"-DINSTRUCTION_SETS={';'.join(INSTRUCTION_SETS)}",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
    ]
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):  # Parallel workers share the build.
        (folder / "CMakeCache.txt").unlink(missing_ok=True)  # It may name other tools.
        for arguments in (configure, ["--build", folder]):
            result = run("cmake", *arguments)
            assert result.returncode == 0, result.stdout
    return folder


def run_preloaded(binary, *arguments):
    # libstdc++ too: ASan needs its exception functions at start-up, and Python does not link it.
    libraries = [
        run("g++", f"-print-file-name={name}").stdout.strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return run(
        *(sys.executable, "-P", *arguments),
        LD_PRELOAD=" ".join(libraries),
        CUDA_VISIBLE_DEVICES="",
        OVERSQUASH_TEST_BINARY=str(binary),
    )


def run_tests(binary, *arguments):
    options = "-q", "-s", "-x", "-p", "no:cacheprovider"
    return run_preloaded(binary, "-m", "pytest", *options, *arguments)


def assert_passes(binary, *arguments):
    result = run_tests(binary, *arguments, "python_tests/stress/test_malformed.py")
    assert result.returncode == 0, result.stdout[-8000:]
    assert int(re.search(r"(\d+) passed", result.stdout)[1]) > 100


def test_cuda_kernels_pass_the_op_tests_under_sanitizers(built):
    assert_passes(built / "sound.so", "-m", "kernel", "python_tests/ops")


def test_cpu_kernels_pass_the_stress_tests_under_sanitizers(built):
    norm_relu = "python_tests/experiments/test_gin_mlp.py"
    tree_layer = "python_tests/experiments/test_tree_kernel.py"
    assert_passes(built / "cpu.so", "python_tests/stress/test_properties.py", norm_relu, tree_layer)


def test_a_removed_barrier_fails_the_op_tests(built):
    test = "python_tests/ops/test_aggregate.py::test_rows_on_both_sides_of_a_split"
    result = run_tests(built / "no_barrier.so", "--tb=line", test)
    assert result.returncode == pytest.ExitCode.TESTS_FAILED, result.stdout[-8000:]
    assert re.search(r"FAILED .*\[(forward|random)", result.stdout)
    assert "Tensor-likes are not" in result.stdout


@pytest.mark.parametrize(
    ("kernel", "report"),
    [
        ("write_out_of_bounds", "heap-buffer-overflow"),
        ("overrun_shared_memory", "heap-buffer-overflow"),
        ("misalign_wide_load", "misaligned address"),
        ("diverge_at_shuffle", "divergent warp exchange"),
        ("diverge_at_barrier", "divergent barrier"),
        ("diverge_at_grid_barrier", "divergent grid barrier"),
    ],
)
def test_planted_faults_are_reported(built, kernel, report):
    result = run(built / "faults", kernel)
    assert result.returncode != 0
    assert report in result.stdout


def test_a_sound_kernel_is_not_reported(built):
    result = run(built / "faults", "sound")
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
@pytest.mark.parametrize(
    ("fault", "report"),
    [("none", ""), ("short_input", "READ of size"), ("odd_address", "misaligned address")],
)
def test_a_cpu_kernel_on_faulty_memory_is_reported(built, instruction_set, fault, report):
    result = run(built / "cpu_faults", instruction_set, fault)
    assert (result.returncode == 0) == (fault == "none"), result.stdout
    assert report in result.stdout


def test_reading_one_element_beyond_a_tensor_is_reported(built):
    """This also needs torch to take its memory from the allocator that ASan watches."""
    script = """
import runpy, torch
runpy.run_path("python_tests/conftest.py")
import oversquash_ext as ox
x = torch.ones(3, 5)
x.untyped_storage().resize_(x.nbytes - 4)
ox.ops.aggregate(x, ox.Complete.from_sizes([3]))
"""
    report = run_preloaded(built / "cpu.so", "-c", script).stdout
    assert "56-byte region" in report, report[-8000:]
    assert "csrc/cpu/" in report
