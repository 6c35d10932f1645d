"""What a precision costs, measured through the real decode path."""

from mkd.evaluate.divergence import text
from mkd.evaluate.harness import tasks
from mkd.evaluate.mixing import SensitivityReport
from mkd.evaluate.perturbation import sensitivity
from mkd.evaluate.reports import TaskReport, TextReport
from mkd.evaluate.retrieval import needle
from mkd.evaluate.retrieval_report import NeedleReport
from mkd.evaluate.tool_calls import tools

__all__ = [
    "NeedleReport",
    "SensitivityReport",
    "TaskReport",
    "TextReport",
    "needle",
    "sensitivity",
    "tasks",
    "text",
    "tools",
]
