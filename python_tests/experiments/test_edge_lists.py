import contextlib
import csv
import gzip
import io
import os
import random
from pathlib import Path

import networkx as nx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from oversquash_ext._common.errors import UserError
from oversquash_ext._data import text as text_module
from oversquash_ext._data.edge_table import cells, layout
from oversquash_ext._tools.diagnose.source import read_source

from graph_file_support import arcs, both_ways, read

KARATE = list(nx.karate_club_graph().edges(data="weight"))
EITHER_WAY = nx.karate_club_graph().to_directed().edges


def rows(pattern, edges=KARATE):
    return "".join(pattern.format(u=u, v=v, w=w, i=i) + "\n" for i, (u, v, w) in enumerate(edges))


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
        "7|20\n20|3\n",
        "7 20 0,5\n\f\n20 3 1,5\n",
        ",0,7\n0,7,20\n1,20,3\n",
        "\t7 20\n\t20 3\n",
        "# FromNodeId\tToNodeId\n% more\n// more\n7\t20 # first\n20\t3 #second\n",
        '"from","to"\n"7","20"\n"20","3"\n',
        ",a,b\n0,7,20\n1,20,3\n",
        '"","x","y"\n"1",7,20\n"2",20,3\n',
        "id,weight,SRC,DST\n0,0.5,7,20\n1,,20,3\n",
        "7;20;0,5\n20;3;1,5\n",
        "7 20 {'weight': 1, 'kind': 'a b'}\n20 3 {}\n7 3 {'weight': 0.0}\n",
        "7 20 {'colour': ' #f00'}\n20 3 {} # {}\n",
        "first node second node\n7 20\n20 3\n",
        "source target\n7,20\n20,3\n",
        "source,target\n7,20.0\n20,3.0\n",
        "source,target\n7,20\nsource,target\n20,3\n",
        'source,target,note\n7,20,"a\n# b"\n20,3\n7,20,#1\n',
        "source,target,weight\n7,20,-1\n20,3,\n7,3,0.0\n",
        "[[ 7 20]\n [20  3]]\n",
    ],
)
def test_numbers_as_people_save_them(tmp_path, text):
    assert arcs(read(tmp_path, text)) == both_ways([(7, 20), (20, 3)])


@pytest.mark.parametrize("name", ["{}", "n{}", "Ann {}"])
@pytest.mark.parametrize(
    ("top", "pattern"),
    [
        ("", "{u}\t{v}\t{w}"),
        ("", "{u},{v},friend"),
        ("sep=;\nSource;Target\n", "{u};{v}"),
        ("Karate club,,\nSource,Target,Weight\n", "{u},{v},{w}"),
        ("Karate club,\n,\nExported in 1977, by Wayne\nSource,Target\n", "{u},{v}"),
        ("Links from A to B\n\nwho\twhom\n", "{u}\t{v}"),
        ("id,node1,node2\n", "{i},{u},{v}"),
        ("weight,to,from\n", "{w},{v},{u}"),
        ("size,Unnamed: 0,u,v,key\n", "{w},{i},{u},{v},0"),
        ("source\ttarget\tlabel\tweight\n", "{u}\t{v}\t\t1"),
        ("subject,predicate,object\n", "{u},likes,{v}"),
        ("h,r,t\n", "{u},{w},{v}"),
        ("Source,Target,Type,Id,Label,Start,End\n", "{u},{v},Undirected,{i},,0,{w}"),
        ("start_time,end_time,start_station,end_station\n", "{w},{i},{u},{v}"),
        ("date,who,whom,hours\n", "2020-01-0{w},{u},{v},{w}.5"),
        ("#node1\tnode2\tcoexpression\tcombined_score\n", "{u}\t{v}\t0\t0.{w}"),
        ("#BioGRID Interaction ID\tGene Interactor A\tGene Interactor B\n", "{i}\t{u}\t{v}"),
        ('"from" "to"\n', '"{i}" "{u}" "{v}"'),
        ('"","V1","V2","V3"\n', '"{i}","{u}","{v}",{w}'),
        ("| from | to |\n|---|---|\n", "| {u} | {v} |"),
    ],
)
def test_tables_as_programs_write_them(tmp_path, name, top, pattern):
    edges = [(name.format(u), name.format(v), w) for u, v, w in KARATE]
    source = read(tmp_path, top + rows(pattern, edges))
    assert (arcs(source), source.num_nodes) == (both_ways(edges), 34)


@pytest.mark.parametrize(
    ("text", "first", "second", "third"),
    [
        ("a b\nb c\n", "a", "b", "c"),
        ("From,To\nNew York,São Paulo\nSão Paulo,東京\n", "New York", "São Paulo", "東京"),
        ("gene1\tgene2\nTP53\tMDM2\nMDM2\t007\n", "TP53", "MDM2", "007"),
        ("who,whom,weight\nC#,Room #3,1\nRoom #3,NaN,2\n", "C#", "Room #3", "NaN"),
        ("source,target\nC #,a # b\nc,a # b\n", "C #", "a # b", "c"),
        ('"Doe, J.","a;b"\n"a;b","say ""hi"" # x"\n', "Doe, J.", "a;b", 'say "hi" # x'),
        ('"New York" Boston\nBoston Lima\n', "New York", "Boston", "Lima"),
        ("10.1 10.10\n10.10 1e3\n", "10.1", "10.10", "1e3"),
        ("250.0 250.00\n250.00 250\n", "250.0", "250.00", "250"),
        ("7 007\n007 +7\n", "7", "007", "+7"),
        (f"{2**63} -1\n-1 {2**63 + 1}\n", str(2**63), "-1", str(2**63 + 1)),
        (f"{2**32} 0\n0 {2**40}\n", str(2**32), "0", str(2**40)),
    ],
)
def test_names_stay_text(tmp_path, text, first, second, third):
    assert arcs(read(tmp_path, text)) == both_ways([(first, second), (second, third)])


@pytest.mark.parametrize("late", ["01", "+1", "-0", "1.0", "1e0", str(2**32 + 1), "-1"])
def test_a_late_name_that_only_looks_like_an_earlier_one(tmp_path, late):
    assert read(tmp_path, "0 1\n" * 1100 + f"{late} 1\n").num_nodes == 3


@pytest.mark.parametrize("length", [7, 8, 17, 100])
def test_late_long_names_that_differ_at_their_end(tmp_path, length):
    first, second = "é" * length + "1", "é" * length + "2"
    text = "a b\n" * 1100 + f"{first} {second}\n"
    assert arcs(read(tmp_path, text)) == both_ways(["ab", (first, second)])


@pytest.mark.parametrize(
    ("text", "cause", "options"),
    [
        (rows("{u}\tlikes\t{v}"), "triples.*--columns 1 3", {"columns": (1, 3)}),
        (rows("{u} 1{w}0 {v}"), "triples", {"columns": (1, 3)}),
        (rows("{i},{u},{v}"), "first column", {"columns": ("2", "3")}),
        (rows("10{w} {u} {v}"), "first column", {"columns": (2, 3)}),
        ("size,who,whom\n" + rows("1{w}0,{u},{v}"), "not say", {"columns": ("who", "whom")}),
        (rows("{u} {v}") + "0 1 5\n", "line 79 .*found 3", {"columns": (1, 2)}),
        ("34 78\n" + rows("{u} {v}"), "count the nodes.*--skip 1", {"skip": 1}),
        ("34\n78\n" + rows("{u} {v}"), "may be a count", {"skip": 2}),
        (rows("{u} {v} {i}"), "holds zeros", {"weight": "none"}),
        (rows("{u} {v} {w}") + "0 33 0\n", "--weight 3", {"weight": 3}),
        ("u,v,label\n" + rows("{u},{v},1") + "0,33,0\n", "zeros", {"weight": "label"}),
        (rows("{u} {v}") + "1 0\n", "both directions and 77 in one", {"direction": "undirected"}),
        ("u,v,flow\n" + rows("{u},{v},2") + "0,33,0\n", "zeros", {"weight": "flow"}),
        ("user,film\n" + rows("{u},{v}"), "--bipartite", {"bipartite": False}),
    ],
)
def test_a_doubt_is_refused_and_its_flag_settles_it(tmp_path, text, cause, options):
    with pytest.raises(UserError, match=cause) as refusal:
        read(tmp_path, text)
    assert f"--{next(iter(options))}" in str(refusal.value)
    assert arcs(read(tmp_path, text, **options)) == both_ways(KARATE)


@pytest.mark.parametrize(
    ("text", "flag"),
    [
        ("cat dog\nant bee\n", "header"),
        ("source target\ntarget sink\n", "header"),
        ("source,target\n#a,b\nb,c\n", "comments"),
        ("%a b\nb c\n", "comments"),
        ("colour,source,target\n#ff0000,1,2\nred,2,3\n", "comments"),
    ],
)
def test_a_line_that_may_be_an_edge(tmp_path, text, flag):
    with pytest.raises(UserError, match=f"--{flag} or --no-{flag}"):
        read(tmp_path, text)
    assert [len(arcs(read(tmp_path, text, **{flag: said}))) for said in (True, False)] == [2, 4]


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("1 2\n2 1\n2 3\n3 2\n", {}, "12 21 23 32"),
        ("1 2\n3 2\n", {"direction": "directed"}, "12 32"),
        ("to,from\n1,2\n3,2\n", {"direction": "directed"}, "21 23"),
        ("# Directed graph: a.txt\n# Nodes: 3 Edges: 2\n1\t2\n3\t2\n", {}, "12 32"),
        ("# Undirected graph: a.txt\n1\t2\n2\t1\n3\t2\n", {}, "12 21 23 32"),
        ("% asym positive\n1 2\t1\t120\n3 2\t1\t121\n3 1\t0\t122\n", {}, "12 32"),
        ("% asym weighted\n1 2 1\n3 2 0\n", {}, "12 32"),
        ("Source,Target,Type\n1,2,Directed\n3,2,Undirected\n", {}, "12 23 32"),
    ],
)
def test_direction(tmp_path, text, options, expected):
    assert arcs(read(tmp_path, text, **options)) == set(map(tuple, expected.split()))


def test_konect_numbers_two_sides_apart_and_counts_lone_nodes(tmp_path):
    source = read(tmp_path, "% bip unweighted\n% 2 3 2\n1 1 \n2 1 \n", "out.women")
    assert arcs(source) == both_ways([("left 1", "right 1"), ("left 2", "right 1")])
    assert (source.name, source.num_nodes) == ("women", 5)
    assert read(tmp_path, "% sym unweighted\n% 2 5 5\n1 2\n2 4\n").num_nodes == 5


def test_what_was_read_and_assumed_is_said(tmp_path):
    content = gzip.compress(b"Title\nu,v,w,x\n1,2,1,a\n1,2,1,a\n4,4,1,a\n2,5,0,a\n")
    source = read(tmp_path, content, "edges.csv.GZ")
    assert source.description == (
        "an edge table with source in column 'u', target in column 'v', weight in column 'w' "
        "(1 more not used): 4 nodes and 1 undirected edge"
    )
    starts = [
        "the text down to line 1",
        "1 numbers",
        "a weight of 0",
        "dropped 1",
        "merged 1",
        "no",
    ]
    assert all(note.startswith(own) for note, own in zip(source.assumptions, starts, strict=True))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no edges"),
        ("#a #b\n\n", "holds no edges.*--no-comments"),
        ("source,target\n", "a header, but no edges"),
        ("1 2\n\n3\n", "line 3 .*cut short"),
        ("1 2 0.5\n" * 1100 + "1 3", "line 1101 .*cut short"),
        ("u,v,w\n" + "1,2,0.5\n" * 1100 + "1,3", "line 1102 .*cut short"),
        ("1 2 a\n" * 1100 + "1 3\n1 2 a\n", "line 1101 .*found 2"),
        ("1 2\n" * 1100 + "1 3 4\n1 2\n", "line 1101 .*found 3"),
        ("# Nodes: 3 Edges: 3\n1 2\n2 3\n", "cut short: it declares 3 edges"),
        ("% sym unweighted\n% 4 3 3\n1 2\n2 3\n", "cut short"),
        ("% sym dynamic\n1 2 +1\n1 2 -1\n", "add and remove"),
        (gzip.compress(b"1 2\n" * 99, mtime=0)[:-9], "not a whole gzip"),
        ("Lima Boston\nNew York Lima\nLima Rome\n", "line 2 .*found 3"),
        ("1,2,5\n,2,5\n", "line 2 .*no name"),
        ('1,2\n"3,4\n', "quote is not closed|cut short"),
        ('a,b\n"b,c\nc,d"x,b\n' + "a,c\n" * 9, "several lines"),
        (rows("n{u},n{v}") + "Total,78\n", "'Total', may be a footer"),
        ("Nodes,33\n" + rows("{u},{v}"), "'Nodes' stands among numbers"),
        ('node,friends\n1,"2,3"\n2,"1,3"\n3,"1,2"\n', "lists of neighbours"),
        ("ant: bee\nbee: ant\nbee: cat\n", "stray marks"),
        ("source target\nAnn Lee Bob Ray\nBob Ray Cy Lee\n", "names 2 columns"),
        ("id,club,age\n1,A,30\n2,A,31\n3,B,30\n4,B,35\n", "table of nodes"),
        ("id,target\n0,0\n1,1\n2,0\n3,1\n", "table of nodes"),
        ("node,community\n0,0\n1,1\n2,0\n3,2\n", "table of nodes"),
        ("from,to,length\ncity,town,km\n" + rows("n{u},n{v},{w}"), "line 2 .*'km'.*units"),
        ("from,to\nint,int\n1,2\n2,3\n3,4\n", "line 2 .*'int'.*units"),
        (rows("{u} {v}") + "32 3", "its 3 breaks the order"),
        (rows("{u} {v}", KARATE[::-1]) + "31 3", "its 3 breaks the order"),
        (rows("{u} {v}", [(*e, 1) for e in sorted(EITHER_WAY)])[:-2], "its 3 breaks the order"),
        ("a,b,sim\n1,2,0\n1,3,0\n2,3,1\n", "'sim' holds zeros"),
        ("0.1 0.2\n0.3 0.4\n0.5 0.6\n0.7 0.8\n", "measurements"),
        ("from,to\n1,2\n2,NA\n3,NA\n", "'NA' stands among numbers"),
        ("from,to\n1,2\n#REF!,2\n", "'#REF!' stands among numbers"),
        ("1 1e+05\n100000 2\n", "wrote as a float"),
        ("Id,Label\n1,Ann\n2,Bob\n", "table of nodes"),
        ("drug,target,source\naspirin,COX1,DrugBank\n", "where the row comes from"),
        ("a,b,x;y\nb,c,x;z\n", "--separator"),
        ("1 " * 99_999, "over 100,000 characters"),
        ("0 1 2 3 4\n1 2 3 4 5\n", "transpose"),
        ("0,1,1\n1,0,0\n1,0,0\n", "--format adjacency"),
        ("0 2 3\n2 0 5\n3 5 0\n", "--format adjacency"),
        (",a,b\na,0,1\nb,1,0\n", "--format adjacency"),
        ("0 1 2 3\n1 2\n2 3\n3\n", "--format adjlist"),
        ("1 2\n".encode("utf-16"), "not UTF-8"),
        ("1 2\n".encode("utf-16-le"), "not UTF-8"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_refusals(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, content, "edges.gz" if content[:2] == b"\x1f\x8b" else "edges.txt")


@pytest.mark.parametrize(
    ("text", "edges"),
    [
        (rows("{u} {v}")[:-1], 78),
        (rows("{u} {v}") + "33 3\n", 79),
        (rows("{v} {u}", KARATE[:1]) + rows("{u} {v}", KARATE[1:]) + "33 3", 79),
        ("id,parent\n1,0\n2,0\n3,1\n4,1\n", 4),
        ("from,to,floor\nn0,hall,ground\n" + rows("n{u},n{v},{w}"), 79),
    ],
    ids=range(5),
)
def test_what_only_resembles_a_cut_a_table_of_nodes_or_units(tmp_path, text, edges):
    assert len(arcs(read(tmp_path, text))) == 2 * edges


def test_each_chunk_is_checked_and_may_have_only_short_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "_SAMPLED_LINES", 4)
    monkeypatch.setattr(cells, "_CHUNK_CELLS", 16)
    for place in range(4, 20):
        with pytest.raises(UserError, match=f"line {place + 1} .*found 3"):
            read(tmp_path, "1,2\n" * place + "1,2,3\n" + "1,2\n" * 3)
    assert read(tmp_path, "u,v,weight,note\n" + "1,2\n" * 20).num_nodes == 2
    assert read(tmp_path, "1 2 3\n" + "1 2\n" * 20 + "1 2 3 4\n", columns=(1, 2)).num_nodes == 2


def test_the_limit_holds_for_unpacked_text(tmp_path, monkeypatch):
    monkeypatch.setattr(text_module, "MAX_CHARACTERS", 100)
    with pytest.raises(UserError, match="past the limit"):
        read(tmp_path, gzip.compress(b"1 2\n" * 99), "long.gz")


def test_a_pipe():
    reader, writer = os.pipe()
    with open(reader), open(writer, "w") as file:
        file.write("1 2\n2 3\n")
        file.close()
        assert read_source(Path(f"/dev/fd/{reader}")).num_nodes == 3


def test_what_the_csv_module_writes_is_read_back(tmp_path, monkeypatch):
    monkeypatch.setattr(text_module, "_BLOCK", 100)
    draw = random.Random(0)
    for _ in range(40):
        names = ["n" + "".join(draw.choices('ab0. ,;#%"|é', k=4)) + str(n) for n in range(34)]
        names = draw.choice([names, draw.sample(range(draw.choice([34, 99, 10**12])), 34)])
        edges = [(names[u], names[v], draw.choice([0, 0.5, 2, ""]), "") for u, v, _ in KARATE]
        order = draw.sample(range(4), 4)
        writer = csv.writer(text := io.StringIO(), delimiter=draw.choice(",;\t"))
        for row in [("Source", "Target", "Weight", "Note"), *edges]:
            writer.writerow([row[place] for place in order])
        source = read(tmp_path, text.getvalue(), direction="directed")
        expected = {(str(u), str(v)) for u, v, weight, _ in edges if weight != 0}
        assert (arcs(source), source.num_nodes) == (expected, 34)


@given(st.text('01a.,; \t\n\n\n"#{}()', max_size=30))
def test_any_text_gives_named_nodes_or_a_clear_error(tmp_path, text):
    with contextlib.suppress(UserError):
        assert all(first and second for first, second in arcs(read(tmp_path, text)))


def test_a_header_above_nothing_but_hashtags(tmp_path):
    with pytest.raises(UserError, match="--no-comments"):
        read(tmp_path, text := "source,target\n#a,#b\n")
    assert arcs(read(tmp_path, text, comments=False)) == both_ways([("#a", "#b")])
