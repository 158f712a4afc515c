"""Scheduled updates: fold the new rows of a growing input into a saved model."""

from scalable_fa.operations.update.run import LATEST, Outcome, update
from scalable_fa.operations.update.scores import list_alarms

__all__ = ["LATEST", "Outcome", "list_alarms", "update"]
