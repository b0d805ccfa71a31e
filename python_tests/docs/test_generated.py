import re

import pytest

import api_page
import command_page
import layer_table
from support import ROOT


@pytest.mark.parametrize(
    "writer", [api_page, command_page, layer_table], ids=lambda writer: writer.PAGE.name
)
def test_a_generated_page_is_current(writer):
    written = writer.PAGE.read_text(encoding="utf-8")
    assert written == writer.page(), f"run python python_tests/{writer.__name__}.py"


@pytest.mark.parametrize("module", api_page.MODULES, ids=api_page.short_name)
def test_every_public_name_has_a_docstring(module):
    assert [name for name, one in api_page.public_names(module) if not one.__doc__] == []


def test_the_install_page_lists_every_environment_variable():
    def variables(*files):
        text = "".join(file.read_text(encoding="utf-8") for file in files)
        return set(re.findall(r"OVERSQUASH_\w+", text))

    sources = [*ROOT.glob("oversquash_ext/**/*.py"), *ROOT.glob("benchmarks/*.py")]
    assert variables(ROOT / "docs/install.md") == variables(ROOT / "CMakeLists.txt", *sources)
