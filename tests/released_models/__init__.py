"""Models that earlier releases stored, with rows and their recorded scores. See record.py."""

from pathlib import Path

RELEASED_MODELS_DIRECTORY = Path(__file__).parent
