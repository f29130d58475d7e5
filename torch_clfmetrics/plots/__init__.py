"""Plot a metric's value. This package never reads a metric's state, so it needs no collective."""

try:
    import matplotlib  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "Plots need matplotlib. Install it, or install torch_clfmetrics with its `plot` extra.",
        name="matplotlib",
    ) from error

from torch_clfmetrics.plots.canvas import render_svg
from torch_clfmetrics.plots.dispatch import draw_value
from torch_clfmetrics.plots.lines import render_legend_literally

__all__ = ["draw_value", "render_legend_literally", "render_svg"]
