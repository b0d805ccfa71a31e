"""Builds for this machine's GPU, then tests, sanitizes and benchmarks there. Needs no network."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WORK = ROOT / "build" / "gpu-check"
SITE = WORK / "site"
SECONDS = 570

# -P: the source folder must not hide the copy that is built here.
PYTHON = [sys.executable, "-P"]
INSTALL = [*PYTHON, "-m", "pip", "install", "--no-index", "--no-deps", "--target", SITE]
PYTEST = [*PYTHON, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
STREAMS = "python_tests/ops/test_cuda_streams.py"


def set_up():
    """Steps, as (name, seconds allowed, command), without which nothing else can run."""
    if wheels := sorted((ROOT / "wheelhouse").glob("*.whl")):
        yield "install tools", 60, [*INSTALL, *wheels]
    yield "build", 200, [*INSTALL, "--no-build-isolation", ROOT]


def checks(device):
    doctor = [*PYTHON, "-m", "oversquash_ext.cli", "doctor", "--device", device]
    yield "doctor", 40, doctor
    others = ["--ignore", STREAMS, "--ignore", "python_tests/simulator"]
    yield "tests", 200, [*PYTEST, *others, "-k", device]
    if device == "cuda":
        yield "side stream, graph capture", 60, [*PYTEST, STREAMS]
        for tool in ("memcheck", "racecheck", "synccheck"):
            ours_only = ["--kernel-name", "kns=2ox4cuda"]  # ox::cuda, mangled
            sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *ours_only]
            yield f"compute-sanitizer {tool}", 60, [*sanitizer, *doctor]
    yield "benchmarks", SECONDS, [*PYTEST, "benchmarks", "-k", device]


def environment(device):
    variables = dict(os.environ, PYTHONUNBUFFERED="1")
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SITE), os.getenv("PYTHONPATH")]))
    if device == "cuda":
        variables.update(OVERSQUASH_CUDA="ON", CUDAARCHS="native")
    return variables


def run(name, seconds, command, variables):
    """Returns a row of the summary, and the command's output."""
    if not shutil.which(command[0]):
        return (name, "FAILED", "0", f"{command[0]} is not on PATH"), ""
    print(f"{name} ...", flush=True)
    log, start = WORK / f"{name.replace(',', '').replace(' ', '-')}.log", time.monotonic()
    if command[0] == "compute-sanitizer":  # Inside torch's cached blocks an overrun goes unseen.
        variables = dict(variables, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    with log.open("w") as output:
        process = subprocess.Popen(
            command, cwd=ROOT, env=variables, stdout=output, stderr=output, process_group=0
        )
        try:
            verdict = "ok" if process.wait(max(seconds, 0)) == 0 else "FAILED"
        except subprocess.TimeoutExpired:
            verdict = "TIMED OUT"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    text = log.read_text(errors="replace").strip()
    if verdict != "ok":
        print(text[-3000:], flush=True)
    return (name, verdict, f"{time.monotonic() - start:.0f}", text.rpartition("\n")[2][:70]), text


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses")
    device = parser.parse_args().device
    deadline = time.monotonic() + SECONDS
    probe = [*PYTHON, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]
    if device == "cuda" and subprocess.run(probe).returncode != 0:
        sys.exit(f"gpu-check: {sys.executable} has no torch that sees a GPU.")
    shutil.rmtree(WORK, ignore_errors=True)
    WORK.mkdir(parents=True)

    rows, needed = [], list(set_up())
    for step in [*needed, *checks(device)]:
        name, seconds, command = step
        row, text = run(
            name, min(seconds, deadline - time.monotonic()), command, environment(device)
        )
        rows.append(row)
        if row[1] != "ok" and step in needed:
            break

    print(text.partition("speed beside the peers")[2].partition("\n")[2])
    for name, verdict, seconds, last_line in [("step", "result", "s", "last line"), *rows]:
        print(f"{name:28}{verdict:10}{seconds:>4}  {last_line}")
    print(f"Logs are in {WORK}")
    return int(any(row[1] != "ok" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
