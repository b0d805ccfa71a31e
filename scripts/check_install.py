"""Builds the last commit in the ways that users do, and tests what gets installed."""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Iterable
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DIST = ROOT / "dist"
PACKAGE = "oversquash_ext"
NOT_IN_SDIST = (".ci/",)
TEST_TOOLS = ["torch-geometric", "pytest", "hypothesis", "pyyaml"]
TESTS = ["python_tests/ops", "python_tests/graph", "python_tests/test_import.py"]
TESTS += ["python_tests/test_release.py"]


def run(
    *command: str | Path, cwd: Path, env: dict[str, str] | None = None, read: bool = False
) -> str:
    """Stops the script if the command fails. With `read`, returns its output."""
    print("+", line := shlex.join(map(str, command)), flush=True)
    output = subprocess.PIPE if read else None
    result = subprocess.run(command, cwd=cwd, env=env, stdout=output, text=True)
    if result.returncode != 0:
        sys.exit(f"{result.stdout or ''}FAILED: {line}")
    return result.stdout or ""


def pip_install(python: Path, *arguments: str | Path, cwd: Path) -> None:
    run(python, "-m", "pip", "install", "--quiet", *arguments, cwd=cwd)


def new_python(work: Path, requirement: str) -> Path:
    run(sys.executable, "-m", "venv", "venv", cwd=work)
    pip_install(python := work / "venv" / "bin" / "python", requirement, cwd=work)
    return python


def python_with(torch: str, work: Path) -> Path:
    """Of an existing virtual environment, or of a new one with this version of torch."""
    if (python := Path(torch).absolute() / "bin" / "python").exists():
        return python
    if not torch.replace(".", "").isdigit():
        sys.exit(f"{torch} is neither a version of torch nor a virtual environment.")
    return new_python(work, f"torch=={torch}")


def built(pattern: str) -> Path:
    if len(found := list(DIST.glob(f"{PACKAGE}-{pattern}"))) != 1:
        sys.exit(f"{DIST} must hold one {pattern}, not {len(found)}. Run `make dist`.")
    return found[0]


def expect_files(archive: Path, found: Iterable[str], wanted: Iterable[str]) -> None:
    found, wanted = set(found), set(wanted)
    if found != wanted:
        sys.exit(f"{archive.name} lacks {sorted(wanted - found)}, and has {sorted(found - wanted)}")
    print(f"{archive.name}: {archive.stat().st_size / 1e6:.1f} MB, with the right files")


def check_contents(tracked: list[str]) -> None:
    with tarfile.open(sdist := built("*.tar.gz")) as sources:
        found = [entry.name.partition("/")[2] for entry in sources if entry.isfile()]
    wanted = [name for name in tracked if not name.startswith(NOT_IN_SDIST)]
    expect_files(sdist, found, [*wanted, "PKG-INFO"])

    with zipfile.ZipFile(wheel := built("*.whl")) as binaries:
        names = [name for name in binaries.namelist() if not name.endswith("/")]
    found = [name for name in names if ".dist-info/" not in name]
    wanted = [name for name in tracked if name.startswith(f"{PACKAGE}/")]
    wanted += [f"{PACKAGE}/{name}" for name in ("py.typed", "_C.pyi", f"_C{EXTENSION_SUFFIXES[0]}")]
    expect_files(wheel, found, wanted)


def dist(work: Path) -> None:
    """Builds the sdist and, from it, the wheel into dist/, and checks their files."""
    run("git", "clone", "--quiet", ROOT, clone := work / "clone", cwd=work)
    run(new_python(work, "build"), "-m", "build", "--outdir", work / "dist", clone, cwd=work)
    for old in DIST.glob(f"{PACKAGE}-*"):
        old.unlink()
    shutil.copytree(work / "dist", DIST, dirs_exist_ok=True)
    check_contents(run("git", "ls-files", cwd=clone, read=True).splitlines())


def wheel(work: Path, torch: str) -> None:
    """Installs the wheel of dist/ beside each torch, and runs the op tests and the demo."""
    binaries, sources = built("*.whl"), built("*.tar.gz")
    python = python_with(torch, work)
    # Every build has the same version, so pip would keep an older one.
    pip_install(python, "--force-reinstall", "--no-deps", binaries, cwd=work)
    pip_install(python, binaries, *TEST_TOOLS, cwd=work)
    # The tests come from the sdist, without the source that could stand in for the wheel.
    (tests := work / "tests").mkdir()
    run("tar", "-xzf", sources, "--strip-components=1", cwd=tests)
    shutil.rmtree(tests / PACKAGE)
    run(python.with_name("oversquash"), "doctor", cwd=tests)
    run(python, "-m", "pytest", "-q", *TESTS, cwd=tests)
    run(python.with_name("oversquash"), "demo", cwd=tests)


def without_nvcc_or_openmp(work: Path) -> dict[str, str]:
    """The environment of a machine that has neither, where the build has to notice by itself."""
    (programs := work / "programs").mkdir()
    for folder in os.get_exec_path():
        for program in Path(folder).absolute().glob("*"):
            if program.name != "nvcc" and not (link := programs / program.name).is_symlink():
                link.symlink_to(program)
    # CMake would also look in /usr/local/bin and the like.
    (toolchain := work / "toolchain.cmake").write_text("set(CMAKE_FIND_USE_CMAKE_SYSTEM_PATH OFF)")
    (compiler := work / "compiler").write_text(
        f'#!/bin/sh\ncase "$*" in *-fopenmp*) exit 1;; esac\nexec {os.getenv("CXX", "c++")} "$@"\n'
    )
    compiler.chmod(0o755)
    choices = ("OVERSQUASH_CUDA", "OVERSQUASH_OPENMP", "CUDACXX", "CUDA_PATH")
    kept = {name: value for name, value in os.environ.items() if name not in choices}
    changed = {"PATH": programs, "CXX": compiler, "CMAKE_TOOLCHAIN_FILE": toolchain}
    return kept | {name: str(path) for name, path in changed.items()}


def bare(work: Path, torch: str) -> None:
    """Installs from a git URL, as on a machine without nvcc or OpenMP, and checks the kernels."""
    python, variables = python_with(torch, work), without_nvcc_or_openmp(work)
    run(python, "-m", "pip", "uninstall", "--quiet", "--yes", PACKAGE, cwd=work)
    install = ["install", "--quiet", f"git+{ROOT.as_uri()}"]
    run(python, "-m", "pip", *install, cwd=work, env=variables)
    doctor = run(python.with_name("oversquash"), "doctor", "--json", cwd=work, read=True)
    report = json.loads(doctor)
    if report["cuda"] or report["openmp"]:
        sys.exit(f"The build still found CUDA ({report['cuda']}) or OpenMP ({report['openmp']}).")
    print(f"{len(report['checks'])} kernel checks passed, without CUDA or OpenMP.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    steps = parser.add_subparsers(dest="step", required=True)
    steps.add_parser("dist", help=dist.__doc__)
    checks = {"wheel": wheel, "bare": bare}
    for name, check in checks.items():
        steps.add_parser(name, help=check.__doc__).add_argument(
            "torch", nargs="+", help="a version, or a virtual environment to install into"
        )
    options = parser.parse_args()
    os.environ.pop("PYTHONPATH", None)  # It could name the source folder.
    if options.step == "dist":
        with tempfile.TemporaryDirectory() as work:
            dist(Path(work))
        return
    for torch in options.torch:
        with tempfile.TemporaryDirectory() as work:
            checks[options.step](Path(work), torch)
    print(f"Passed with {', '.join(options.torch)}.")


if __name__ == "__main__":
    main()
