import pytest

import api_page
import layer_table


@pytest.mark.parametrize("writer", [api_page, layer_table], ids=lambda writer: writer.PAGE.name)
def test_a_generated_page_is_current(writer):
    written = writer.PAGE.read_text(encoding="utf-8")
    assert written == writer.page(), f"run python python_tests/{writer.__name__}.py"


@pytest.mark.parametrize("module", api_page.MODULES, ids=api_page.short_name)
def test_every_public_name_has_a_docstring(module):
    assert [name for name, one in api_page.public_names(module) if not one.__doc__] == []
