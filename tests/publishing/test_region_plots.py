import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from hf_syntax import InputError, plot_regions
from hf_syntax.publishing.plots import SentencePlot, plot_sentences


@pytest.fixture
def saved_figures(monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    return figures


def test_plot_regions_draws_condition_means_in_reading_order(saved_figures):
    rng = np.random.default_rng(0)
    regions = {"bare": ["subject", "verb"], "full": ["subject", "that", "verb"]}
    rows = [
        (panel, condition, region, rng.normal(len(region) + len(panel)))
        for panel in ("x", "yy")
        for _ in range(100)
        for condition, names in regions.items()
        for region in names
    ]
    table = pd.DataFrame(rows, columns=["type", "condition", "region", "surprisal"])
    bars = plot_regions(table, "a.svg", condition_column="condition", panel_column="type")
    expected = table.groupby(["type", "condition", "region"], sort=False)["surprisal"].agg(["mean", "sem"])
    assert bars["mean"].tolist() == pytest.approx(expected["mean"].tolist())
    assert (bars["upper"] - bars["lower"]).tolist() == pytest.approx(
        (3.92 * expected["sem"]).tolist(), rel=0.1
    )
    (figure,) = saved_figures
    assert [axes.get_title("left") for axes in figure.axes] == ["x", "yy"]
    assert [label.get_text() for label in figure.axes[0].get_xticklabels()] == regions["full"]
    patches = [patch for axes in figure.axes for patch in axes.patches]
    assert [patch.get_height() for patch in patches] == pytest.approx(expected["mean"].tolist())
    assert np.ptp([patch.get_width() for patch in patches]) < 1e-9


@pytest.mark.parametrize(
    ("options", "message"),
    [({"measures": "entropy"}, "no column 'entropy'"), ({"panel_column": "item"}, "has 20 values")],
)
def test_plot_regions_with_unusable_column_raises(options, message):
    with pytest.raises(InputError, match=message):
        plot_regions(pd.DataFrame({"item": range(20), "region": 1, "surprisal": 2.0}), "a.svg", **options)


def test_plot_sentences_has_equal_bars_and_labeled_panels(saved_figures):
    plots = [
        SentencePlot(["I", "disappeared."], [1, 2], "(S I disappeared .)", "first"),
        SentencePlot(["Go"], [3]),
    ]
    plot_sentences(plots, "a.svg")
    (figure,) = saved_figures
    assert [axes.get_title("left") for axes in figure.axes] == ["first", "", "Sentence 2"]
    assert np.ptp([patch.get_width() for axes in figure.axes for patch in axes.patches]) < 1e-9
