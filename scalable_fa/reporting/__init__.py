"""One self-contained HTML page about a fitted model."""

from scalable_fa.reporting.page import report

__all__ = ["report"]
