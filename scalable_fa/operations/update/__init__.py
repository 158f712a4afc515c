"""Scheduled updates: fold the new rows of a growing input into a saved model."""

from scalable_fa.operations.update.alarms import list_alarms
from scalable_fa.operations.update.run import LATEST, Outcome, update

__all__ = ["LATEST", "Outcome", "list_alarms", "update"]
