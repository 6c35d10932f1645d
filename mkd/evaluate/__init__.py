"""What a precision costs, measured through the real decode path."""

from mkd.evaluate.divergence import text
from mkd.evaluate.harness import tasks
from mkd.evaluate.reports import TaskReport, TextReport

__all__ = ["TaskReport", "TextReport", "tasks", "text"]
