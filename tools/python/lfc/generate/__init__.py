"""`lfc generate`, and the client of the process that runs a compiled model."""

from typing import Any

Request = dict[str, Any]  # the command's flags, as the `lfc` program passes them
