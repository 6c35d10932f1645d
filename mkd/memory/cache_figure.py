"""The picture of `mkd plan --trace`."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from mkd.memory.cache_plan import CachePlan


def draw_hits(plan: CachePlan) -> Figure:
    figure = Figure((6.4, 4.2), layout="constrained")
    axes = figure.subplots()
    axes.plot(list(plan.hit_rates), list(plan.hit_rates.values()), color="#0072b2")
    for (name, (tokens, rate)), marker in zip(plan.tiers.items(), "os^", strict=False):
        axes.plot(max(tokens, 1), rate, marker, color="#d55e00", label=f"{name}: {rate:.1%}")
    axes.set(xscale="log", xlabel="Cache, in tokens", ylabel="Prompt tokens that hit", ylim=(0, None))
    axes.xaxis.set_major_formatter(EngFormatter())
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    gibibytes = plan.kv_bytes_per_token / 2**30
    in_bytes = axes.secondary_xaxis(
        "top", functions=(lambda n: np.asarray(n) * gibibytes, lambda n: np.asarray(n) / gibibytes)
    )
    in_bytes.set_xlabel("GiB")
    in_bytes.xaxis.set_major_formatter("{x:,g}")
    title = f"{plan.model}: calculated for {plan.requests:,} requests"
    figure.suptitle(title, fontsize=10, x=0.01, ha="left", parse_math=False)
    return figure
