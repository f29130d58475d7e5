"""Shared plot utilities: the figure, the colors, and rendering users' text without markup."""

import io
import warnings
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from matplotlib import font_manager, rc_context, rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from torch_clfmetrics.base.messages import sanitize_name

Array = NDArray[Any]
# Seven colors from Okabe and Ito's palette and three from Tol's, all colorblind-safe.
COLORS: tuple[str, ...] = (
    "#0072B2",
    "#D55E00",
    "#009E73",
    "#CC79A7",
    "#E69F00",
    "#56B4E9",
    "#222222",
    "#999933",
    "#882255",
    "#332288",
)
GRAY = "#777777"
# More classes than this do not fit on an axis, so the worst are shown.
MAX_TICK_LABELS = 20
# A name with more characters than this is truncated.
MAX_LABEL_LENGTH = 28
_REGULAR_FONT_WEIGHT = 400


def create_figure(width: float, height: float) -> Figure:
    """Return a figure of `width` by `height` inches.

    It is not registered with pyplot, so it needs no display and does not have to be closed.
    """
    figure = Figure(figsize=(width, height), dpi=120, layout="constrained")
    # Notebooks call `_repr_png_` to display an object. It is set on the instance, because Weights &
    # Biases rejects a subclass of `Figure`.
    vars(figure)["_repr_png_"] = partial(_render_png, figure)
    return figure


def render_svg(figure: Figure) -> bytes:
    """Return a reproducible SVG, with text elements that the browser renders in its fonts."""
    image = io.BytesIO()
    # A fixed hash salt makes the element ids deterministic.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}), warnings.catch_warnings():
        # The browser renders the text, so glyphs that matplotlib's fonts lack do not matter.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
        figure.savefig(image, format="svg", metadata={"Date": None})
    return image.getvalue()


def _render_png(figure: Figure) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png")
    return image.getvalue()


def get_literal_text_properties(names: Sequence[str]) -> dict[str, Any]:
    """Return text properties that disable mathtext and have fonts for the `names`."""
    fonts = dict.fromkeys(
        _find_font(character) for character in "".join(names) if not character.isascii()
    )
    families = [*rcParams["font.family"], *filter(None, fonts)]
    return {"parse_math": False, "usetex": False, "fontfamily": families}


def set_tick_labels(axis: Any, names: Sequence[str], step: int = 1, **properties: Any) -> None:
    """Label every `step`-th index of `axis` with its name."""
    labels = [sanitize_name(name, MAX_LABEL_LENGTH) for name in names[::step]]
    ticks = range(0, len(names), step)
    axis.set_ticks(ticks, labels, **get_literal_text_properties(labels), **properties)
    axis.set_tick_params(length=0)


def style_axes(ax: Axes, title: str, x_label: str = "", y_label: str = "") -> None:
    """Set the title and the axis labels of `ax`, and apply the style that all plots share."""
    ax.set_title(title, loc="left", fontsize=11, **get_literal_text_properties([title]))
    ax.set(xlabel=x_label, ylabel=y_label, axisbelow=True)
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[["bottom", "left"]].set_color(GRAY)
    ax.tick_params(color=GRAY, labelsize=9)


def select_worst(
    values: Array, higher_is_better: bool | None, worst_count: int, sample_count: int
) -> list[Array]:
    """Select the worst `values`, which are the lowest unless `higher_is_better` is False.

    Returns:
        The indices of the `worst_count` worst values, and those of up to `sample_count` others that
        are evenly spaced in sorted order.
    """
    order = np.argsort(-values if higher_is_better is False else values, kind="stable")
    # Drop the NaNs, which sort last, but keep at least one index after the worst to sample from.
    order = order[: max(worst_count + 1, np.count_nonzero(values == values))]
    sampled_ranks = np.unique(np.linspace(len(order) - 1, worst_count, sample_count).astype(int))
    return [order[:worst_count], order[sampled_ranks]]


@cache
def _find_font(character: str) -> str | None:
    """Return the name of an installed regular font that has `character`, or None.

    Sans-serif fonts are preferred. The font "Last Resort" is skipped, because it has only
    placeholder glyphs.
    """
    fonts = font_manager.fontManager.ttflist
    for font in sorted(fonts, key=lambda font: ("Sans" not in font.name, font.name)):
        is_regular = font.style == "normal" and font.weight == _REGULAR_FONT_WEIGHT
        is_usable = is_regular and "Last Resort" not in font.name
        if is_usable and font_manager.get_font(font.fname).get_char_index(ord(character)):
            return font.name
    return None
