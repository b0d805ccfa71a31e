"""A page's Python blocks run in order. A text block that comes next is what one prints."""

import itertools
import textwrap

import torch
from torch_geometric.nn import GCN

import oversquash_ext as ox

from docs_support import blocks, each_page


def readers_own():
    """What a page without imports takes for granted."""
    edge_index, batch = torch.tensor([[0, 1, 3], [1, 2, 4]]), torch.tensor([0, 0, 0, 1, 1])
    data = {"x": torch.randn(5, 8), "edge_index": edge_index, "num_nodes": 5, "batch": batch}
    return {"torch": torch, "ox": ox, "model": GCN(8, 8, num_layers=3), **data}


@each_page()
def test_no_block_escapes_the_tests(page):
    assert {block.language for block in blocks(page)} <= {"python", "sh", "text", "json"}


@each_page("python")
def test_the_examples_run_and_print_what_is_shown(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = blocks(page)
    has_imports = any("import " in block.code for block in found if block.language == "python")
    names = {"__name__": __name__, **({} if has_imports else readers_own())}
    for block, following in itertools.pairwise([*found, None]):
        if block.language == "python":
            code = "\n" * (block.line - 1) + textwrap.dedent(block.code)  # For the traceback.
            exec(compile(code, page, "exec"), names)
            printed = capsys.readouterr().out
            if following and following.language == "text":
                assert printed.split() == following.code.split(), f"line {following.line}"
