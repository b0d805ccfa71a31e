"""Runs several commands in one launch of torchrun, which takes longer than they do."""

import json
import sys
import time
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch

from oversquash_ext.training import _ranks as ranks

from run_support import command

commands, folder = json.loads(sys.argv[1]), Path(sys.argv[2])
with ranks.joined(torch.device("cpu")), mock.patch.object(ranks, "joined", nullcontext):
    outcomes = {name: command(*arguments) for name, arguments in commands.items()}
    # As if the backend's limit were a moment, and the first rank's evaluation took longer.
    torch.distributed.barrier()
    torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=0.05))
    outcomes["slow"] = ranks.from_first(lambda: time.sleep(0.5) or ranks.own())
(folder / f"rank-{ranks.own()}.json").write_text(json.dumps(outcomes))
threads = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
assert not any("gloo" in name for name in threads), "the process group outlives the run"
