"""The script of the long runs, with a stand-in for `oversquash` that notes its arguments."""

import os
import subprocess
from collections import Counter

from oversquash_ext.cli import _sweep

from relational_support import write_molecules
from run_support import succeed, toy_tables, write_tables
from support import ROOT


def test_every_run_is_configured_once_in_a_folder_of_its_own(tmp_path, monkeypatch):
    data = tmp_path / "my data"
    for name in ("ENZYMES", "NCI1"):
        write_tables(data / name, toy_tables(attributes=name == "ENZYMES"), name)
    write_molecules(data / "qm9-rebuilt")
    (program := tmp_path / "oversquash").write_text('#!/bin/sh\nIFS="|"; echo "$*"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    script = ["sh", ROOT / "scripts/paper_runs.sh", data, tmp_path / "my runs"]
    jobs = []
    monkeypatch.setattr(_sweep, "sweep", lambda own, *_, **__: jobs.extend(own) or [])
    for line in subprocess.check_output(script, text=True).splitlines():
        succeed(*line.split("|"))
    assert Counter(job.run.experiment for job in jobs) == {"tu": 33, "qm9": 4, "tree": 19}
    assert len({job.folder for job in jobs}) == len(jobs)
