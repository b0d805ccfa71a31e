"""TensorBoard's log. On a full disk, SummaryWriter's thread dies with a traceback, or hangs."""

import importlib.util
import time
from pathlib import Path
from typing import Any

from oversquash_ext._common import Record
from oversquash_ext._common.errors import UserError
from oversquash_ext._common.files import explained


def check_installed() -> None:
    if importlib.util.find_spec("tensorboard") is None:
        raise UserError("--tensorboard needs: pip install 'oversquash-ext[tensorboard]'")


class EventLog:
    def __init__(self, folder: Path) -> None:
        self._path = folder / f"events.out.tfevents.{time.time():.6f}"
        with explained("write to", folder):
            folder.mkdir(exist_ok=True)
        self._append(file_version="brain.Event:2")
        # Hides what a killed start logged after its last checkpoint.
        self._append(step=0, session_log={"status": "START"})

    def add(self, row: Record) -> None:
        values = [{"tag": key, "simple_value": row[key]} for key in row if key != "period"]
        self._append(step=row["period"], summary={"value": values})

    def _append(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer import record_writer

        event = Event(wall_time=time.time(), **fields)
        with explained("write", self._path), self._path.open("ab") as file:
            record_writer.RecordWriter(file).write(event.SerializeToString())
