"""A command replaces and removes only what it wrote itself, for the same input."""

import json

import pytest

from oversquash_ext._common.errors import UserError
from oversquash_ext._common.files import LEDGER, check_writable, write_files


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != LEDGER}


def test_own_files_are_replaced_and_stale_ones_removed_unless_edited(tmp_path):
    write_files(tmp_path, {"a": b"1", "stale": b"1", "edited": b"1"}, "input")
    write_files(tmp_path, {"other": b"1"}, "another input")
    (tmp_path / "edited").write_text("mine")
    assert write_files(tmp_path, {"a": b"2"}, "input") == [str(tmp_path / "a")]
    assert contents(tmp_path) == {"a": b"2", "edited": b"mine", "other": b"1"}


@pytest.mark.parametrize(
    ("name", "cause"),
    [("mine", "not known"), ("link", "not known"), ("edited", "changed"), ("other", "another")],
)
def test_other_files_are_refused_before_anything_is_written(tmp_path, name, cause):
    write_files(tmp_path, {"a": b"1", "edited": b"1"}, "input")
    write_files(tmp_path, {"other": b"1"}, "another input")
    for own in ("mine", "edited"):
        (tmp_path / own).write_text("mine")
    (tmp_path / "link").symlink_to("a")
    before = contents(tmp_path)
    with pytest.raises(UserError, match=f"{name} .*{cause}.*--out"):
        check_writable(tmp_path, [name], "input")
    with pytest.raises(UserError, match=cause):
        write_files(tmp_path, {"a": b"2", name: b"2"}, "input")
    assert contents(tmp_path) == before


def test_a_write_that_was_killed_after_its_ledger_can_be_repeated(tmp_path):
    write_files(tmp_path, {"a": b"1"}, "input")
    write_files(tmp_path, {"a": b"2"}, "input")
    (tmp_path / "a").write_bytes(b"1")
    write_files(tmp_path, {"a": b"3"}, "input")
    assert contents(tmp_path) == {"a": b"3"}


def test_a_ledger_reaches_no_file_outside_its_folder(tmp_path):
    write_files(folder := tmp_path / "out", {"a": b"1"}, "input")
    (tmp_path / "a").write_bytes(b"1")
    (folder / LEDGER).write_text(
        json.dumps({"../a": json.loads((folder / LEDGER).read_text())["a"]})
    )
    write_files(folder, {}, "input")
    assert (tmp_path / "a").exists()
    (folder / LEDGER).write_text("[1]")
    with pytest.raises(UserError, match="damaged"):
        write_files(folder, {}, "input")
