import contextlib
import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oversquash_ext._common.errors import UserError
from oversquash_ext._data import edge_lines
from oversquash_ext._data.edge_list import read_edge_list
from oversquash_ext._tools.diagnose.source import read_source


@pytest.fixture
def read(tmp_path):
    def edges_of(content, has_header=None, name="edges.txt"):
        (path := tmp_path / name).write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        edges, names = read_edge_list(path, has_header, [])
        return [(names[first], names[second]) for first, second in edges.T]

    return edges_of


@pytest.mark.parametrize(
    "text",
    [
        "7 20\n20 3",
        "  7   20 \r\n\r\n20\t3\r\n",
        "7 20\r20 3\r",
        "\ufeffSource;Target\n7;20\n;\n20;3\n",
        "u,v\n7, 20\n20, 3\n",
        "7,20,\n20,3,\n",
        "7 20;\n20 3;\n",
        "7,\t20\n20,\t3\n",
        "7\t\t20\n20\t3\n",
        "7 20\n20,3\n",
        "7 20 0,5\n\f\n20 3 1,5\n",
        ",0,7\n0,7,20\n1,20,3\n",
        "\t7 20\n\t20 3\n",
        "# FromNodeId\tToNodeId\n% more\n// more\n7\t20 # first\n20\t3 #second\n",
        '"from","to"\n"7","20"\n"20","3"\n',
        ",a,b\n0,7,20\n1,20,3\n",
        '"","x","y"\n"1",7,20\n"2",20,3\n',
        "id,weight,SRC,DST\n0,0.5,7,20\n1,,20,3\n",
        "7;20;0,5\n20;3;1,5\n",
        "7 20 {'weight': 1, 'kind': 'a b'}\n20 3 {}\n",
        "7 20 {'colour': ' #f00'}\n20 3 # {}\n",
        "7.000e+00 2.000e+01\n20 3.0\n",
        "%%MatrixMarket matrix coordinate pattern symmetric\n% note\n20 20 2\n7 20\n20 3\n",
        "first node second node\n7 20\n20 3\n",
        "source target\n7,20\n20,3\n",
    ],
)
def test_numbers_as_people_save_them(read, text):
    assert read(text) == [("7", "20"), ("20", "3")]


@pytest.mark.parametrize(
    ("text", "first", "second", "third"),
    [
        ("a b\nb c\n", "a", "b", "c"),
        ("From,To\nNew York,São Paulo\nSão Paulo,東京\n", "New York", "São Paulo", "東京"),
        ("gene1\tgene2\nTP53\tMDM2\nMDM2\t007\n", "TP53", "MDM2", "007"),
        ("who,whom,weight\nC#,Room #3,1\nRoom #3,NaN,2\n", "C#", "Room #3", "NaN"),
        ('"Doe, J.","a;b"\n"a;b","say ""hi"" # x"\n', "Doe, J.", "a;b", 'say "hi" # x'),
        ('"New York" Boston\nBoston Lima\n', "New York", "Boston", "Lima"),
        ("source target\ntarget sink\n", "source", "target", "sink"),
        ("10.1 10.10\n10.10 1e3\n", "10.1", "10.10", "1e3"),
        (f"{2**63} -1\n-1 {2**63 + 1}\n", str(2**63), "-1", str(2**63 + 1)),
    ],
)
def test_names(read, text, first, second, third):
    assert read(text) == [(first, second), (second, third)]


def test_a_first_line_that_may_be_either(read):
    assert len(read("node1 node2\nnode3 node4\n")) == 2
    assert len(read("cat dog\nant bee\n")) == 2
    assert read("cat dog\nant bee\n", has_header=True) == [("ant", "bee")]
    assert len(read("from to\nant bee\n", has_header=False)) == 2


def test_each_assumption_is_noted(tmp_path):
    (path := tmp_path / "edges.csv.GZ").write_bytes(gzip.compress(b"u,v,w\n1,2,1\n2,1,1\n4,4,1\n"))
    source = read_source(path, None)
    assert (source.num_nodes, source.edge_index.size(1)) == (3, 2)
    starts = ["line 1 is a header", "read columns 1 and 2", "1 numbers"]
    assert all(map(str.startswith, source.assumptions, starts))
    assert len(source.assumptions) == len(starts)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no edges"),
        ("# only\n\n", "holds no edges"),
        ("source,target\n", "a header, but no edges"),
        ("1 2\n\n3\n", "line 3 .*expected two nodes"),
        ("Lima Boston\nNew York Lima\n", "line 2 .*found 3"),
        ("1,2,5\n,2,5\n", "line 2 .*no name"),
        ('1,2\n"3,4\n', "line 2 .*quote"),
        pytest.param("1 {" * 9999, "over 10,000 characters", id="long"),
        ("0 1 2 3 4\n1 2 3 4 5\n", "transpose"),
        ("0,1,1\n1,0,0\n1,0,0\n", "adjacency matrix"),
        ("1 2\n".encode("utf-16"), "not UTF-8"),
        ("1 2\n".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_refusals(read, content, message):
    with pytest.raises(UserError, match=message):
        read(content)


def test_limits_and_a_cut_archive(read, monkeypatch):
    with pytest.raises(UserError, match="not a whole gzip"):
        read(gzip.compress(b"1 2\n" * 99)[:-9], name="cut.gz")
    monkeypatch.setattr(edge_lines, "MAX_CHARACTERS", 100)
    with pytest.raises(UserError, match="past the limit"):
        read(gzip.compress(b"1 2\n" * 99), name="long.gz")


@given(st.text('01a.,; \t\n\n\n"#{}', max_size=30))
def test_any_text_gives_named_nodes_or_a_clear_error(read, text):
    with contextlib.suppress(UserError):
        assert all(first and second for first, second in read(text))
