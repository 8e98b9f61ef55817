"""Summaries, as TensorBoard's event files. They need the extra `summary`."""

from .summary_record import SummaryRecord

__all__ = ["SummaryRecord"]
