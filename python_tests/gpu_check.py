"""Tests, races and sanitizes the kernels on this machine's GPU, in steps. Needs no network.

Every result is appended to DIR/results.jsonl as it comes. gpu_table.py makes the docs' table of it.
"""

import argparse
import contextlib
import json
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
CORES = len(os.sched_getaffinity(0))

# The seconds allowed on 16 cores. The set-up and any one step fit 8 minutes, and all of them 25.
SET_UP_SECONDS, GRACE_SECONDS = 120, 5
SECONDS = {
    "doctor": 45,
    "tests": 330,
    "races": 350,
    "demo": 100,
    "memcheck": 190,
    "racecheck": 190,
    "synccheck": 120,
}
SANITIZERS = ["memcheck", "racecheck", "synccheck"]

# -P: the source folder must not hide the copy that is installed here.
PYTHON = [sys.executable, "-P"]
INSTALL = [
    *PYTHON,
    "-m",
    "pip",
    "install",
    "--no-index",
    "--no-deps",
    "--upgrade",
    "--target",
    SITE,
]
PYTEST = [*PYTHON, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-p", "gpu_check_plugin"]


def set_up(wheel):
    """The commands that install the tools and the package. A second build is incremental."""
    if tools := sorted((ROOT / "wheelhouse").glob("*.whl")):
        yield [*INSTALL, *tools]
    from_source = ["--no-build-isolation", f"--config-settings=build-dir={WORK / 'cmake'}", ROOT]
    yield [*INSTALL, *([wheel] if wheel else from_source)]


def command_of(step, device):
    """Returns it, and the variables that it needs."""
    oversquash = [*PYTHON, "-m", "oversquash_ext.cli", step, "--device", device]
    if step == "doctor":
        return oversquash, {}
    if step == "demo":
        return [*oversquash, "--out", WORK / "demo"], {}
    if step == "races":
        rehearsal = ["--rehearse", "--benchmark-disable"] * (device == "cpu")
        return [*PYTEST, "benchmarks/test_gpu_headlines.py", "-k", device, *rehearsal], {}

    # Each process holds a CUDA context of half a gigabyte.
    parallel = [*PYTEST, "-n", str(min(CORES, 12)), "--continue-on-collection-errors"]
    variables = {"OMP_WAIT_POLICY": "passive"}
    if step == "tests":
        return [*parallel, "-m", "gpu" if device == "cuda" else "kernel"], variables
    ours_only = ["--kernel-name", "kns=2ox4cuda"]  # ox::cuda, mangled
    sanitizer = ["compute-sanitizer", "--tool", step, "--error-exitcode", "1", *ours_only]
    tests = ["python_tests/ops", "-m", "gpu and kernel", "-k", "not 2_to_the_31"]
    # Inside torch's cached blocks, an overrun would go unseen.
    variables |= {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "HYPOTHESIS_PROFILE": "short"}
    return [*sanitizer, "--target-processes", "all", *parallel, *tests], variables


def run_until(deadline, command, variables, log):
    """Returns the verdict."""
    if not shutil.which(command[0]):
        print(f"{command[0]} is not on PATH", file=log, flush=True)
        return "FAILED"
    process = subprocess.Popen(
        command, cwd=ROOT, env=variables, stdout=log, stderr=log, process_group=0
    )
    try:
        return "ok" if process.wait(max(deadline - time.monotonic(), 0)) == 0 else "FAILED"
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)  # pytest then prints its failures.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        return "TIMED OUT"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


class Check:
    def __init__(self, folder, device):
        self.folder, self.results, self.rows = folder, folder / "results.jsonl", []
        paths = [str(SITE), str(ROOT / "python_tests"), os.getenv("PYTHONPATH")]
        self.variables = dict(os.environ, PYTHONUNBUFFERED="1", GPU_CHECK_RESULTS=str(self.results))
        self.variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        if device == "cuda":
            self.variables.update(OVERSQUASH_CUDA="ON", CUDAARCHS="native")

    def run(self, step, seconds, commands, variables):
        """Returns whether all commands passed in time."""
        print(f"{step} ...", flush=True)
        start, verdict = time.monotonic(), "ok"
        deadline = start + seconds * max(1, 16 / CORES)
        variables = {**self.variables, **variables, "GPU_CHECK_STEP": step}
        path = self.folder / f"{'sanitizers' if step in SANITIZERS else step}.log"
        with path.open("a+", errors="replace") as log:
            first = log.tell()
            for command in commands:
                if verdict == "ok":
                    verdict = run_until(deadline, command, variables, log)
            log.seek(first)
            text = log.read().strip()
        if verdict != "ok" or step == "races":
            print(text.rpartition("speed beside the peers")[2][-9000:], flush=True)
        row = {"step": step, "verdict": verdict, "seconds": round(time.monotonic() - start)}
        self.rows.append(row | {"last_line": text.rpartition("\n")[2][:70]})
        with self.results.open("a") as results:
            print(json.dumps(self.rows[-1]), file=results)
        return verdict == "ok"


def parse_options(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--steps", nargs="+", choices=SECONDS, default=list(SECONDS), help="default: all")
    add("--out", type=Path, default=WORK / "results", metavar="DIR", help="for results and logs")
    source = parser.add_mutually_exclusive_group().add_argument
    source("--wheel", type=Path, help="default: build for the card that is present")
    source("--installed", action="store_true", help="check the copy that Python already has")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses")
    options = parser.parse_args(arguments)
    if options.wheel and not options.wheel.is_file():
        parser.error(f"--wheel: there is no file {options.wheel}")
    return options


def main(arguments=None):
    options = parse_options(arguments)
    probe = [*PYTHON, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]
    if options.device == "cuda" and subprocess.run(probe).returncode != 0:
        sys.exit(f"gpu_check: {sys.executable} has no torch that sees a GPU.")
    options.out.mkdir(parents=True, exist_ok=True)
    check = Check(options.out.absolute(), options.device)
    if options.installed:
        shutil.rmtree(SITE, ignore_errors=True)
    wheel = options.wheel and options.wheel.absolute()
    if options.installed or check.run("set-up", SET_UP_SECONDS, set_up(wheel), {}):
        for step in filter(options.steps.__contains__, SECONDS):
            command, variables = command_of(step, options.device)
            check.run(step, SECONDS[step], [command], variables)

    for row in check.rows:
        print("{step:12}{verdict:10}{seconds:>5} s  {last_line}".format(**row))
    print(f"Results and logs are in {options.out}")
    return int(any(row["verdict"] != "ok" for row in check.rows))


if __name__ == "__main__":
    sys.exit(main())
