"""From records to conversations, and through a chat template to tokens and labels."""

from collections.abc import Mapping, Sequence
from typing import Any

Message = dict[str, Any]
Tools = Sequence[Mapping[str, Any]] | None
