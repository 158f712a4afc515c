"""Scheduled updates: fold the new rows of a growing input into a saved model. Begin with `run.py`."""

from scalable_fa.operations.update.alarms import list_alarms
from scalable_fa.operations.update.run import Outcome, update
from scalable_fa.operations.update.state import LATEST

__all__ = ["LATEST", "Outcome", "list_alarms", "update"]
