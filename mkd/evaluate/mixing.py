"""Which parts of a model `sensitivity` measures, its report, and the mixed recipe that follows from it."""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import tomli_w

from mkd.base import validate
from mkd.config import ModelConfig, Precision, WeightChoice, parse_precision
from mkd.errors import OptionError, needing_extra
from mkd.evaluate.reports import Report, Table, interval
from mkd.memory import byte_counts
from mkd.model.inventory import Tensor, inventory

# The formats that are compared by default.
NARROW = "uint4"
WIDE = "int8,kv=int8"

_FEED_FORWARD = {
    f"{prefix}{name}" for prefix in ("", "shared_", "expert_") for name in ("gate", "up", "down")
} | {"routed_in", "routed_out"}
if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LONGEST_BAR = 24


class TensorSet(NamedTuple):
    """Half of one layer, or one kind of matrix in every layer."""

    name: str
    layer: int | None
    half: str  # attention, feed-forward or head
    tensors: tuple[Tensor, ...]
    bytes_saved: int

    def row(self, kl: dict[str, float]) -> dict[str, Any]:
        cost = {
            "kl": kl,
            "bytes_saved": self.bytes_saved,
            "kl_per_gib": kl["mean"] * 2**30 / self.bytes_saved,
        }
        return {"name": self.name, "layer": self.layer, "half": self.half, **cost}


@dataclass(frozen=True)
class Mixer:
    """Makes recipes that hold each matrix of a model in either a narrow format or a wide one."""

    config: ModelConfig
    narrow: WeightChoice
    wide: Precision

    @classmethod
    def create(cls, config: ModelConfig, narrow: WeightChoice, wide: Precision | WeightChoice) -> "Mixer":
        wide = parse_precision("wide", wide)
        if wide.overrides:
            raise OptionError("wide cannot have overrides; add them to the recipe afterwards")
        mixer = cls(config, Precision(narrow).weights, wide)
        if min(mixer.savings.values()) <= 0:
            raise OptionError(f"{mixer.narrow} is not narrower than {wide.as_text()}, so no byte is saved")
        return mixer

    @property
    def all_narrow(self) -> Precision:
        return dataclasses.replace(self.wide, weights=self.narrow, rest=self.narrow)

    @property
    def savings(self) -> dict[Tensor, int]:
        """Bytes, for each matrix that a precision quantises."""

        def size(tensor: Tensor, precision: Precision) -> int:
            return tensor.held_format(self.config, precision, 1).nominal_bytes(tensor.held_shape(1))

        narrow = self.all_narrow
        return {t: size(t, self.wide) - size(t, narrow) for t in inventory(self.config) if t.is_quantised}

    @property
    def parts(self) -> list[TensorSet]:
        """The layers in order, and then the kinds."""
        savings = self.savings
        members: dict[tuple[str, int | None, str], list[Tensor]] = defaultdict(list)
        for tensor in savings:
            members[tensor.name, None, _half(tensor)].append(tensor)
            if tensor.layer is not None:
                members[f"layer {tensor.layer} {_half(tensor)}", tensor.layer, _half(tensor)].append(tensor)
        parts = [
            TensorSet(*key, tuple(tensors), sum(map(savings.__getitem__, tensors)))
            for key, tensors in members.items()
        ]
        return sorted(parts, key=lambda part: part.layer is None)

    def spare_bytes(self, budget: int | str) -> int:
        """What a budget leaves once every matrix is narrow."""
        least = byte_counts.weight_bytes(self.config, [self.all_narrow], nominal=True)
        if (size := validate.byte_size("budget", budget)) < least:
            raise OptionError(
                f"the budget is {validate.format_bytes(size)}, but with every matrix in {self.narrow} "
                f"the weights take {validate.format_bytes(least)}"
            )
        return size - least

    def within(self, budget: int | str, kl: Mapping[str, float]) -> Precision:
        """Matrices are widened in order of KL for each byte, while they fit. `kl` is by a part's name."""
        spare = self.spare_bytes(budget)
        savings = self.savings
        costs = self._matrix_kls(kl)
        widened = set()
        for tensor in sorted(savings, key=lambda tensor: -costs[tensor] / savings[tensor]):
            if savings[tensor] <= spare:
                spare -= savings[tensor]
                widened.add(tensor)
        return self._precision(widened)

    def _matrix_kls(self, kl: Mapping[str, float]) -> dict[Tensor, float]:
        """Each matrix's KL, which is too noisy to measure alone.

        The KL of half a layer is divided among its matrices in proportion to the mean KL of their kinds.
        """
        parts = self.parts
        typical = {part.name: kl[part.name] / len(part.tensors) for part in parts if part.layer is None}
        costs = {tensor: typical[tensor.name] for part in parts for tensor in part.tensors}
        for part in (part for part in parts if part.layer is not None):
            whole = sum(typical[tensor.name] for tensor in part.tensors) or 1
            costs |= {tensor: kl[part.name] * typical[tensor.name] / whole for tensor in part.tensors}
        return costs

    def _precision(self, widened: Collection[Tensor]) -> Precision:
        """Narrow weights and a wide rest, with the exceptions as overrides."""
        tensors = list(self.savings)
        exceptions = {
            self.wide.weights: [t for t in tensors if t.role == "weights" and t in widened],
            self.narrow: [t for t in tensors if t.role == "rest" and t not in widened],
        }
        overrides = {
            pattern: format for format, some in exceptions.items() for pattern in _patterns(some, tensors)
        }
        return dataclasses.replace(self.wide, weights=self.narrow, overrides=overrides)


def _half(tensor: Tensor) -> str:
    if tensor.layer is None:
        return tensor.name
    return "feed-forward" if tensor.name in _FEED_FORWARD else "attention"


def _patterns(some: Sequence[Tensor], among: Sequence[Tensor]) -> list[str]:
    """Paths, with a star where it stands for a whole kind or for all of a layer's experts."""
    names_left_out = {tensor.name for tensor in among if tensor not in some}

    def pattern(tensor: Tensor) -> str:
        if tensor.layer is not None and tensor.name not in names_left_out:
            return f"layers.*.{tensor.name}"
        if tensor.is_expert and all(sibling in some for sibling in tensor.siblings):
            return f"layers.{tensor.layer}.expert_*"
        return tensor.path

    return list(dict.fromkeys(map(pattern, some)))


@dataclass(frozen=True, repr=False)
class SensitivityReport(Report):
    """The parts of a model, ranked by the KL that rounding each one costs for a byte saved."""

    model: str
    tokens: int
    rows: list[dict[str, Any]]  # most KL for each byte first; a kind of matrix has None for its layer
    _mixer: Mixer

    def recipe(self, budget: int | str) -> tuple[Precision, Precision]:
        """Prefill's and decode's. Prefill is wide, and decode's weights fit in `budget`, such as "1GiB"."""
        kl = {row["name"]: row["kl"]["mean"] for row in self.rows}
        return self._mixer.wide, self._mixer.within(budget, kl)

    def to_toml(self, budget: int | str) -> str:
        """That recipe as a config file."""
        prefill, decode = self.recipe(budget)
        formats = self._mixer.narrow, prefill.weights, prefill.kv, prefill.rest, prefill.state
        if not all(isinstance(one, str) for one in formats):
            raise OptionError("a config file holds only built-in formats; use the report's recipe in Python")
        return tomli_w.dumps({"model": self.model, "prefill": prefill.to_dict(), "decode": decode.to_dict()})

    def figure(self) -> "Figure":
        with needing_extra("plots"):
            from mkd.evaluate.sensitivity_figure import draw_sensitivity
        return draw_sensitivity(self.to_dict())

    def to_dict(self) -> dict[str, Any]:
        formats = {"narrow": str(self._mixer.narrow), "wide": self._mixer.wide.to_dict()}
        return {"model": self.model, "tokens": self.tokens, **formats, "rows": self.rows}

    def _tables(self) -> list[Table]:
        what = f"KL in nats from {self.model} in float32 over {self.tokens} tokens"
        what += f", with one part in {self._mixer.narrow}"
        tables = []
        for caption, are_kinds in ((f"Kinds of matrix. {what}", True), ("Layers", False)):
            rows = [row for row in self.rows if (row["layer"] is None) == are_kinds]
            most = rows[0]["kl_per_gib"] or 1
            cells = [
                [
                    row["name"],
                    interval(row["kl"], "{:.5f}"),
                    validate.format_bytes(row["bytes_saved"]),
                    f"{row['kl_per_gib']:.3g}",
                    "#" * round(_LONGEST_BAR * row["kl_per_gib"] / most),
                ]
                for row in rows
            ]
            tables.append((caption, ["part", "KL (95%)", "saves", "KL per GiB", ""], cells))
        return tables
