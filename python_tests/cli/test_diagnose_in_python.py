import json
from html.parser import HTMLParser
from pathlib import Path

import networkx as nx
import pytest
import torch
from torch_geometric.data import Batch, Data, HeteroData, InMemoryDataset
from torch_geometric.loader import DataLoader

import oversquash_ext as ox
from oversquash_ext._tools.diagnose import survey
from oversquash_ext._tools.diagnose.command import describe

from run_support import succeed
from topology_support import tensors

BELLS = nx.barbell_graph(4, 0)
INWARDS = Data(edge_index=torch.tensor([[1, 2, 3, 4], [0, 0, 0, 0]]), num_nodes=5)


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def as_data(graph, **attributes):
    return Data(edge_index=tensors(graph)[0], num_nodes=len(graph), **attributes)


def figures(graphs, **options):
    report = ox.diagnose(graphs, **options).to_dict()
    return {key: report[key] for key in report.keys() - {"name", "read", "assumptions"}}


class Stored(InMemoryDataset):
    def __init__(self, graphs):
        super().__init__()
        self.data, self.slices = self.collate(graphs)


def test_a_path_gives_what_the_command_prints_and_writes_only_when_asked():
    nx.write_edgelist(BELLS, "bells.txt", data=False)
    result = ox.diagnose("bells.txt", 2)
    assert [path.name for path in Path().iterdir()] == ["bells.txt"]
    report = succeed("diagnose", "bells.txt", "--layers", 2) | {"files": []}
    assert result.to_dict() == report
    assert str(result) == "\n".join(describe(report))
    assert ox.diagnose("bells.txt", direction="directed").to_dict()["left_out"]


def test_every_kind_of_one_graph_gives_the_same_figures():
    multi = nx.MultiGraph([*BELLS.edges, (0, 1), (2, 2)])
    multi = nx.compose(nx.empty_graph(8, nx.MultiGraph), multi)
    weighted = nx.compose(BELLS, nx.Graph([(0, 7, {"weight": 0})]))
    zeros = torch.tensor([weight for *_, weight in weighted.edges(data="weight", default=2)] * 2)
    expected = figures(as_data(BELLS))
    assert (expected["edges"], expected["bottlenecks"][0]["nodes"]) == (13, ["3", "4"])
    for graphs in (BELLS, [BELLS], multi, weighted, as_data(weighted, edge_weight=zeros)):
        assert figures(graphs) == expected
    assert figures(BELLS.to_directed()) == expected | {"edges": 26, "directed": True}
    assert figures(weighted, weight="none")["edges"] == 14


def test_every_kind_of_data_set_gives_the_same_figures():
    graphs = [nx.path_graph(3), nx.empty_graph(2), BELLS]
    each = list(map(as_data, graphs))
    expected = figures(each)
    assert (expected["graphs"], expected["nodes"], expected["isolated_nodes"]) == (3, 13, 2)
    assert expected["bottlenecks"] == [{"graph": 3, "nodes": ["3", "4"], "curvature": -1}]
    shuffled = Stored(each[::-1])[[2, 1, 0]]
    for same in (graphs, iter(each), Batch.from_data_list(each), shuffled, DataLoader(each, 2)):
        assert figures(same) == expected


def test_a_directed_graph_gets_only_directed_measures_unless_asked():
    result = ox.diagnose(INWARDS, 2)
    report = result.to_dict()
    assert (report["edges"], report["directed"], report["diameter"]["max"]) == (4, True, 1)
    assert report["under_reaching"]["value"] == pytest.approx([1, 0.8, 0.8])
    assert report["source_share"]["value"] == pytest.approx([1, 5**-0.5])
    assert "curvature" in report["left_out"]
    assert not report.keys() & report["left_out"]
    assert list(result.figures()) == ["overview"]
    assert "--direction undirected, or symmetrize=True" in " ".join(str(result).split())
    assert figures(nx.star_graph(4, nx.DiGraph).reverse(), layers=2) == figures(INWARDS, layers=2)
    assert figures(INWARDS, symmetrize=True) == figures(nx.star_graph(4))


def test_a_notebook_gets_a_table_and_figures_in_which_names_stay_text():
    names = {3: "<script>$x$", 4: ("\x1b[2J", 250.0)}
    graph = nx.relabel_nodes(BELLS, names)
    graph.name = "</p><b>\n$\\frac{$"
    result, tags, texts = ox.diagnose(graph), [], []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed(result._repr_html_())
    assert {*tags} == {"div", "p", "br", "span", "table", "tr", "th", "td", "img"}
    assert "<script>$x$" in "".join(texts)
    assert str(result).startswith("</p><b>\\n$\\frac{$: 1 graph")
    assert "\x1b" not in str(result)
    report = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert report["bottlenecks"][0]["nodes"] == list(map(str, names.values()))


def test_only_long_work_shows_progress(monkeypatch, capsys):
    ox.diagnose(BELLS)
    monkeypatch.setattr(survey, "_QUICK_SIZE", 10)
    ox.diagnose(BELLS, progress=False)
    assert capsys.readouterr() == ("", "")
    ox.diagnose(BELLS)
    assert "curvature:  80%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("graphs", "options", "error", "message"),
    [
        ([], {}, ValueError, "graphs is empty"),
        (INWARDS.edge_index, {}, TypeError, r"Data\(edge_index"),
        ([INWARDS, (INWARDS, 1)], {}, TypeError, r"graphs\[1\] is of type tuple"),
        (HeteroData(), {}, TypeError, "to_homogeneous"),
        (Data(num_nodes=3), {}, ValueError, "no edge_index"),
        ([Data(torch.ones(4), INWARDS.edge_index), INWARDS], {}, IndexError, r"graphs\[0\].edge_"),
        (nx.empty_graph(3), {}, ValueError, "no edge between"),
        (BELLS, {"layers": 33}, ValueError, "between 1 and 32"),
        (BELLS, {"layers": 1.5}, TypeError, "layers must be an integer"),
        (BELLS, {"header": True}, TypeError, "header is for reading a file"),
        (BELLS, {"weight": "length"}, ValueError, "has the attribute 'length'"),
        (BELLS, {"symmetrize": True, "direction": "directed"}, ValueError, "contradicts"),
        ("nothing.txt", {}, ValueError, "cannot read nothing.txt"),
    ],
)
def test_refusals(graphs, options, error, message):
    with pytest.raises(error, match=message):
        ox.diagnose(graphs, **options)


def test_a_lone_atom_among_the_graphs():
    atom = Data(edge_index=torch.tensor([]), num_nodes=1)
    assert ox.diagnose([nx.path_graph(3), atom]).to_dict()["isolated_nodes"] == 1
