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


def test_the_readme_takes_its_figures_from_the_performance_page():
    def figures(text):
        return set(re.findall(r"\b[0-9]+(?:\.[0-9]+)?\b", text))

    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    headlines = figures(readme.partition("## Speed")[2].partition("\n## ")[0])
    assert headlines
    assert headlines <= figures((ROOT / "docs/performance.md").read_text(encoding="utf-8"))
