"""Mixture-of-experts inference in JAX, with a precision for each phase and a checked paged cache.

The names here, and those that the docs use, are the public interface. The rest may change between releases.
"""

from mkd import backends, evaluate, faults, formats
from mkd.bench.profile import read_profile
from mkd.cache.digest import token_hash
from mkd.cache.handoff import export_pages, import_pages
from mkd.cache.table import FAULT_KINDS, PageTable
from mkd.config import Precision
from mkd.convert.export import export
from mkd.convert.quantize import quantize
from mkd.differentiable import forward
from mkd.engine import Engine, Model
from mkd.engine.inspection import Inspection, inspect
from mkd.engine.reports import Score, Stats
from mkd.errors import (
    CapacityError,
    CheckpointError,
    Fault,
    MkdError,
    MkdWarning,
    OptionError,
    PageFault,
    RequestError,
)
from mkd.memory.cache_plan import CachePlan, plan_cache
from mkd.memory.gpus import Gpu
from mkd.memory.planner import Plan, plan
from mkd.memory.traffic import DeploymentPlan, plan_deployment
from mkd.model.sampler import Sampler
from mkd.scheduler.request import Completion, Event, Request
from mkd.sequences import Sequences
from mkd.steps import decode_step, new_cache, prefill_step
from mkd.text.chat.tools import ToolCall

__version__ = "0.1.0"

__all__ = [
    "FAULT_KINDS",
    "CachePlan",
    "CapacityError",
    "CheckpointError",
    "Completion",
    "DeploymentPlan",
    "Engine",
    "Event",
    "Fault",
    "Gpu",
    "Inspection",
    "MkdError",
    "MkdWarning",
    "Model",
    "OptionError",
    "PageFault",
    "PageTable",
    "Plan",
    "Precision",
    "Request",
    "RequestError",
    "Sampler",
    "Score",
    "Sequences",
    "Stats",
    "ToolCall",
    "backends",
    "decode_step",
    "evaluate",
    "export",
    "export_pages",
    "faults",
    "formats",
    "forward",
    "import_pages",
    "inspect",
    "new_cache",
    "plan",
    "plan_cache",
    "plan_deployment",
    "prefill_step",
    "quantize",
    "read_profile",
    "token_hash",
]
