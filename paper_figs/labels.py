"""Putting a label beside each point of a plot, where it covers least."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.transforms import Bbox

# Offsets in points, with the alignment that goes with each. Earlier ones are preferred.
_PLACES = [
    ((across * 5, up * reach), {1: "left", -1: "right"}[across], {1: "bottom", 0: "center", -1: "top"}[up])
    for reach in (2, 8)
    for up in (0, 1, -1)[reach > 2 :]
    for across in (1, -1)
]


def label_points(
    axes: Axes, points: Sequence[tuple[float, float]], labels: Sequence[str], colours: Sequence[str] = ()
) -> None:
    """Call this last, since it measures the finished layout."""
    figure = axes.get_figure(root=True)
    figure.draw_without_rendering()
    ends = [axes.transData.transform(line) for bars in axes.collections for line in bars.get_segments()]
    taken = [Bbox([line.min(0), line.max(0)]).padded(1.5) for line in ends]
    taken += [Bbox([centre, centre]).padded(5) for centre in axes.transData.transform(points)]
    for point, label, colour in zip(points, labels, colours or ["black"] * len(labels), strict=True):
        candidates = [
            axes.annotate(
                label, point, offset, textcoords="offset points", ha=ha, va=va, fontsize=8, color=colour
            )
            for offset, ha, va in _PLACES
        ]
        chosen = min(candidates, key=lambda text: _covered(text.get_window_extent(), taken, axes.bbox))
        for text in candidates:
            if text is not chosen:
                text.remove()
        chosen.set_in_layout(False)
        taken.append(chosen.get_window_extent())


def _covered(box: Bbox, taken: Sequence[Bbox], frame: Bbox) -> int:
    """The area that lies on something else, or outside the frame."""

    def overlap(other: Bbox) -> float:
        shared = Bbox.intersection(box, other)
        return shared.width * shared.height if shared else 0

    return round(sum(map(overlap, taken)) + overlap(box) - overlap(frame))
