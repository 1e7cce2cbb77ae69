"""What a command returns."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Outcome:
    """What a command prints: `text`, or `data` under --json. It exits with 1 unless `ok`."""

    text: str
    data: dict[str, Any]
    ok: bool = True
