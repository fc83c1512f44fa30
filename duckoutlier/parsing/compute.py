"""`pyarrow.compute`, imported on first use. The import takes longer than a small query."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    return getattr(importlib.import_module("pyarrow.compute"), name)
