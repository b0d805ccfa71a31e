"""What the readers, the training and the tools share."""

from typing import Any

Record = dict[str, Any]  # What becomes a JSON object: a configuration, a result, a report.
