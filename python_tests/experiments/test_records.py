import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oversquash_ext._common.errors import UserError
from oversquash_ext._data import records as json_records
from oversquash_ext._data.records import field, read_records


def read(path):
    return list(read_records(path, lambda record: field(record, "a", str)))


@given(
    texts=st.lists(st.text(max_size=4), max_size=20),
    as_list=st.booleans(),
    indent=st.sampled_from([None, 1]),
    newline=st.sampled_from(["\n", "\r\n", "\n\n", " \r\n\t"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    name=st.sampled_from(["f.json", "f.gz", "F.JSONL.GZ"]),
)
def test_any_way_of_saving_reads_the_same(
    tmp_path, monkeypatch, texts, as_list, indent, newline, encoding, name
):
    monkeypatch.setattr(json_records, "MAX_RECORD_CHARACTERS", 80)
    monkeypatch.setattr(json_records, "_PIECE", 7)
    records = [{"a": text} for text in texts]
    parts = [records] if as_list else records
    text = "".join(json.dumps(part, indent=indent, ensure_ascii=False) + "\n" for part in parts)
    content = text.replace("\n", newline).encode(encoding)
    (tmp_path / name).write_bytes(content if name == "f.json" else gzip.compress(content))
    assert read(tmp_path / name) == texts


@pytest.mark.parametrize("as_list", [False, True])
def test_numbers_keep_their_values_and_types(tmp_path, as_list):
    record = {"id": 2**63 - 1, "values": [0.1, -1e300, 2.0, 2, True, None, {"inner": []}]}
    (tmp_path / "f.json").write_text(json.dumps([record] if as_list else record))
    assert list(read_records(tmp_path / "f.json", repr)) == [repr(record)]


def test_nan_reads_from_lines_and_a_list_says_so(tmp_path):
    path, record = tmp_path / "f.json", {"labels": [float("nan"), -float("inf"), 10**30]}
    path.write_text(json.dumps(record))
    assert list(read_records(path, repr)) == [repr(record)]
    path.write_text(json.dumps([record]))
    with pytest.raises(UserError, match=r"NaN .* one record on each line"):
        list(read_records(path, repr))


GOOD = '{"a": "b"}'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{GOOD}\r\n\r\n{{}}", "line 3: a is missing"),
        (f"{GOOD}\n" * 40 + '{"a": 1}', "line 41: a must be text, not 1"),
        (f'{GOOD}\n{{"a": \n{GOOD}\n{GOOD}', "line 2: not valid JSON"),
        (f"{GOOD}\n7", "line 2: a record must be an object"),
        (f"[{GOOD},\n{GOOD}, {{}}]", "record 3: a is missing"),
        (f"[{GOOD}\n{GOOD}]", "record 2: not valid JSON .*I expect ','"),
        (f"[{GOOD}", "premature EOF"),
        (f"[{GOOD}] {GOOD}", "trailing garbage"),
        (json.dumps([{"a": "b" * 1000}]), "record 1: .* at most 100 characters"),
        (json.dumps({"a": "b" * 120}), "at most 100 characters"),
        (json.dumps({"a": "b" * 1000}), "at most 100 characters"),
    ],
    ids=range(11),
)
def test_a_fault_is_named_with_its_file_and_line(tmp_path, monkeypatch, text, message):
    monkeypatch.setattr(json_records, "MAX_RECORD_CHARACTERS", 100)
    monkeypatch.setattr(json_records, "_PIECE", 16)
    (tmp_path / "f.jsonl").write_bytes(text.encode())
    with pytest.raises(UserError, match=rf"f\.jsonl, .*{message}"):
        read(tmp_path / "f.jsonl")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("f.gz", gzip.compress(GOOD.encode(), mtime=0)[:-9], "not a whole gzip file"),
        ("f.gz", GOOD.encode(), "not a whole gzip file"),
        ("f.json", gzip.compress(GOOD.encode(), mtime=0), "name it .gz"),
        ("f.json", GOOD.encode("utf-16"), "not UTF-8"),
        ("f.json", b"[" * 100_000, "nested too deeply"),
        ("f.json", b'{"a":' * 100_000, "recursion depth"),
        ("f.json", b"[" + b'{"a": [' * 100_000, "nested too deeply"),
        ("f.json", b'[{"a": 1' + b"0" * 5000 + b"}]", "integer overflow"),
        ("f.json", b"[" + b" " * 63_000 + b"1" * 5000 + b"]", "integer overflow"),
        ("f.json", b'[{"a": 1e' + b"9" * 30 + b"}]", "not valid JSON"),
    ],
    ids=range(10),
)
def test_a_file_of_another_kind(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read(tmp_path / name)
