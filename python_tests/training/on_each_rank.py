"""Runs several commands in one launch of torchrun, which takes longer than they do."""

import json
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import torch

from oversquash_ext.training import _ranks as ranks

from run_support import command

commands, folder = json.loads(sys.argv[1]), Path(sys.argv[2])
with ranks.joined(torch.device("cpu")), mock.patch.object(ranks, "joined", nullcontext):
    outcomes = {name: command(*arguments) for name, arguments in commands.items()}
(folder / f"rank-{ranks.own()}.json").write_text(json.dumps(outcomes))
threads = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
assert not any("gloo" in name for name in threads), "the process group outlives the run"
