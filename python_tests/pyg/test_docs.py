import re

import pytest

import layer_table
from support import ROOT


def test_the_table_of_layers_is_what_the_adapters_say():
    written = layer_table.PAGE.read_text(encoding="utf-8")
    assert written == layer_table.page(), "run python_tests/layer_table.py"


@pytest.mark.parametrize("page", ["add-fa.md", "relational.md", "diagnostics.md", "remedies.md"])
def test_a_guides_examples_run_and_print_what_it_shows(capsys, page):
    guide = (ROOT / "docs" / page).read_text(encoding="utf-8")
    blocks = re.findall(r"```(python|text)\n(.*?)```", guide, re.DOTALL)
    exec("".join(code for kind, code in blocks if kind == "python"), {"__name__": __name__})
    shown = "".join(text for kind, text in blocks if kind == "text")
    assert capsys.readouterr().out.split() == shown.split()
