"""What the evaluations' pictures are drawn on."""

import io

from matplotlib.figure import Figure


class ShownFigure(Figure):
    """A figure that a notebook shows. A plain one appears only once pyplot has drawn something."""

    def finish(self, title: str) -> None:
        for axes in self.axes:
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(alpha=0.25)
        self.suptitle(title, fontsize=9, x=0.01, ha="left", parse_math=False)

    def _repr_png_(self) -> bytes:
        self.savefig(picture := io.BytesIO(), format="png")
        return picture.getvalue()
