import gzip
import io
import json

import networkx as nx
import pytest
import scipy.io

from oversquash_ext._common.errors import UserError

from graph_file_support import arcs, both_ways, read

BANNER = "%%MatrixMarket matrix coordinate"


def matrix_market(graph, dense=False):
    matrix = nx.to_scipy_sparse_array(graph)
    scipy.io.mmwrite(file := io.BytesIO(), matrix.toarray() if dense else matrix, symmetry=None)
    return file.getvalue().decode()


WRITERS = {
    "graphml": lambda graph: "\n".join(nx.generate_graphml(graph)),
    "gexf": lambda graph: "\n".join(nx.generate_gexf(graph)),
    "gml": lambda graph: "\n".join(nx.generate_gml(graph)),
    "net": lambda graph: "\n".join(nx.generate_pajek(graph)),
    "json": lambda graph: json.dumps(nx.node_link_data(graph, edges="links")),
    "mtx": matrix_market,
    "mm": lambda graph: matrix_market(graph, dense=True),
}


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("suffix", WRITERS)
def test_what_a_library_writes_is_read_back(tmp_path, suffix, directed):
    graph = nx.convert_node_labels_to_integers(nx.gnm_random_graph(12, 25, 0, directed), 1)
    nx.set_edge_attributes(graph, 2.5, "weight")
    edges = {(str(u), str(v)) for u, v in graph.to_directed().edges}
    graph.add_edge(1, 13, weight=0.0)
    graph.add_node(14)
    text = WRITERS[suffix](graph)
    for content, name in [(text, f"g.{suffix}"), ("\ufeff" + text.replace("\n", "\r\n"), "g.txt")]:
        source = read(tmp_path, content, name)
        assert (arcs(source), source.num_nodes, source.is_directed) == (edges, 14, directed)
    if suffix != "net":  # Pajek counts no edges.
        with pytest.raises(UserError, match="cut short"):
            read(tmp_path, text[: len(text) * 3 // 4], f"g.{suffix}")


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("g.mtx", "%MatrixMarket matrix coordinate pattern symmetric \n4 4 2\n1 2\n2 3", {}),
        ("g.mtx", f"{BANNER} real general\n% a\n\n4 4 4\n1 2 1\n2 1 1\n2 3 1\n3 2 1 \n", {}),
        ("g.mtx", f"{BANNER} integer symmetric\n4 4 2\n2 1 0.5\n3 2 0,5\n", {}),
        ("g.col", "c a note\np edge 4 2\ne 1 2\ne 3 2\n", {}),
        ("g.gr", "p tw 4 2\n1 2\n3 2\n", {}),
        ("g.graph", "% a note\n4 2\n2\n1 3\n2\n\n", {}),
        ("g.txt", "4 2 011\n9 2 5\n9 1 5 3 7\n9 2 7\n9\n", {"format": "metis"}),
        ("g.net", "*Vertices 4\n*Arcs\n*Edgeslist\n2 1 3\n", {}),
        ("g.net", "*vertices 4\n*Edges\n1 2\n*Arcs\n2 3 1 c Red\n3 2\n", {}),
        ("g.adjlist", "#a.py\n# GMT Tue\n# \n1\n2 1 3\n3\n4\n", {}),
        ("g.txt", "1:\n2: 1, 3\n4\n", {"format": "adjlist"}),
        ("g.csv", ",2,1,4,3\n1,1,0,0,0\n2,0,1,0,1\n3,1,0,0,0\n4,0,0,,0\n", {"format": "adjacency"}),
        ("g.csv", "1;2;3;4\n0;0,5;0;0\n0,5;0;1;0\n0;1;0;0\n0;0;0;0\n", {"format": "adjacency"}),
    ],
)
def test_a_path_and_a_lone_node(tmp_path, name, text, options):
    source = read(tmp_path, text, name, **options)
    assert (arcs(source), source.num_nodes) == (both_ways([(1, 2), (2, 3)]), 4)


def test_a_matrix_that_is_not_square_has_two_sides(tmp_path):
    source = read(tmp_path, f"{BANNER} pattern general\n2 3 2\n1 1\n2 1\n")
    assert arcs(source) == both_ways([("row 1", "column 1"), ("row 2", "column 1")])
    table = read(tmp_path, ",1,2,3\n1,1,0,0\n2,1,0,0\n", format="adjacency", bipartite=True)
    assert (arcs(table), table.num_nodes, source.num_nodes) == (arcs(source), 5, 5)


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("g.mtx", f"{BANNER} pattern symmetric\n%4 4 2\n2 1\n3 2\n", {}, "in a comment"),
        ("g.mtx", f"{BANNER} pattern general\n% a\n3 3 1\n2 1\n3 2\n", {}, "Line 5"),
        ("g.mtx", f"{BANNER} pattern general\n3 3 {10**12}\n2 1\n", {}, "cut short"),
        ("g.mtx", f"{BANNER} pattern general\n{10**12} 3 1\n2 1\n", {}, "the limit is"),
        ("g.mtx", "3 3 1\n2 1\n", {}, "lacks the first line"),
        (
            "g.mtx",
            f"{BANNER} pattern symmetric\n3 3 1\n2 1\n",
            {"direction": "directed"},
            "declares",
        ),
        ("g.mtx", f"{BANNER} pattern general\n3 3 1\n2 1\n", {"skip": 1}, "--skip does not apply"),
        ("g.xml", "<graphml><graph ></graph><graph ></graph></graphml>", {}, "several graphs"),
        ("g.json", '{"nodes": [{"id": "a"}], "links": [{"source": 0, "target": 1}]}', {}, "ids"),
        ("g.col", "p edge 3 3\ne 1 2\ne 3 2\n", {}, "cut short"),
        ("g.col", "p edge 3 1\ne 1 4\n", {}, "node 4, but declares 1 to 3"),
        ("g.graph", "3 2\n2\n1 3\n", {}, "cut short"),
        ("g.net", "*Vertices 2\n*Matrix\n0 1\n1 0\n", {}, r"\*matrix"),
        ("g.csv", "0,1,1\n1,0,0\n", {"format": "adjacency"}, "cut short.*--bipartite"),
        ("g.txt", "digraph G {\na -> b\n}\n", {}, "DOT"),
        ("g.txt", "[[1, 2], [2, 3]]", {}, "JSON or Python"),
        ("g.txt", "0 2\n1 {}\n2 {}\n", {}, "multiline"),
        ("g.xlsx", b"PK\3\4", {}, "spreadsheet"),
        ("edge.csv.gz", gzip.compress(b"0,1\n1,2\n", mtime=0), {}, "one file of an OGB folder"),
        ("edge.csv", "0,1\n1,2\n0,1\n", {}, "--format table"),
    ],
)
def test_refusals(tmp_path, name, content, options, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, content, name, **options)
