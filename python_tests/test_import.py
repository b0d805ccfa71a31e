import ast
import re
import shutil
from pathlib import Path

from oversquash_ext import _native

from support import run_python

PACKAGE = Path(_native.__file__).parent


def test_the_stub_has_the_names_and_argument_counts_of_the_binary():
    stub = {}
    for node in ast.parse((PACKAGE / "_C.pyi").read_text(encoding="utf-8")).body:
        if isinstance(node, ast.FunctionDef):
            stub[node.name] = len(node.args.posonlyargs)
        elif isinstance(node, ast.AnnAssign) and not node.target.id.startswith("_"):
            stub[node.target.id] = node.annotation.id
    if _native.binary.build_info()["cuda"] is None:
        del stub["launch_count"], stub["set_dry_run"]
    # pybind11 puts the signature in the docstring, as name(arg0: type, arg1: type).
    assert stub == {
        name: len(re.findall(r"\barg\d+:", one.__doc__)) if callable(one) else type(one).__name__
        for name, one in vars(_native.binary).items()
        if not name.startswith("_") and not isinstance(one, type)
    }


def test_import_loads_no_optional_library_and_takes_an_instruction_set():
    program = (
        "import sys, oversquash_ext as ox;"
        "print(bool({'torch_geometric', 'scipy'} & {*sys.modules}), end=' ');"
        "print(ox._native.binary.instruction_set())"
    )
    assert run_python("-c", program, OVERSQUASH_ISA="Baseline").stdout == "False baseline\n"


def test_unknown_instruction_set():
    result = run_python("-c", "import oversquash_ext", OVERSQUASH_ISA="neon9")
    assert "OVERSQUASH_ISA: instruction set 'neon9' is not available" in result.stderr


def test_a_source_folder_that_hides_the_installed_copy(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "oversquash_ext", ignore=shutil.ignore_patterns("*.so"))
    # An editable install finds the binary through a finder of its own, which a plain one lacks.
    program = (
        "import sys;"
        "sys.meta_path[:] = [f for f in sys.meta_path if 'ScikitBuild' not in type(f).__name__];"
        f"sys.path.insert(0, {str(tmp_path)!r}); import oversquash_ext"
    )
    assert "that source folder hides an installed copy" in run_python("-c", program).stderr
