import re

import layer_table
from support import ROOT


def test_the_table_of_layers_is_current():
    written = layer_table.PAGE.read_text(encoding="utf-8")
    assert written == layer_table.page(), "run python python_tests/layer_table.py"


def test_the_install_page_lists_every_environment_variable():
    def variables(*files):
        text = "".join(file.read_text(encoding="utf-8") for file in files)
        return set(re.findall(r"OVERSQUASH_\w+", text))

    sources = [*ROOT.glob("oversquash_ext/**/*.py"), *ROOT.glob("benchmarks/*.py")]
    assert variables(ROOT / "docs/install.md") == variables(ROOT / "CMakeLists.txt", *sources)
