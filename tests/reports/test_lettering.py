"""A prompt in a figure is whole, and has no boxes for letters."""

import warnings

import matplotlib.figure
import matplotlib.font_manager
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from runs import SAMPLES, train

from dreambooth_tools import compare
from dreambooth_tools.reports import figures

LONG = "sks 犬 " + "WIDE WORDS ON A MEADOW, " * 12 + "犬" * 40 + " $end$"


@pytest.fixture
def fonts(monkeypatch):
    """The font files that seem to be installed."""
    files = []
    monkeypatch.setattr(matplotlib.font_manager, "findSystemFonts", lambda: files)
    for cached in (figures.installed_fonts, figures.font_for):
        cached.cache_clear()
    yield files
    for cached in (figures.installed_fonts, figures.font_for):
        cached.cache_clear()


def font_with_a_dog(path):
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    pen.lineTo((500, 800))
    pen.lineTo((1000, 0))
    pen.closePath()
    builder = FontBuilder(1000)
    builder.setupGlyphOrder([".notdef", "dog"])
    builder.setupCharacterMap({ord("犬"): "dog"})
    builder.setupGlyf(dict.fromkeys([".notdef", "dog"], pen.glyph()))
    builder.setupHorizontalMetrics(dict.fromkeys([".notdef", "dog"], (1000, 0)))
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": "One Dog", "styleName": "Regular"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(path)
    return str(path)


@pytest.mark.slow
@pytest.mark.oldest
@pytest.mark.parametrize("has_font", [True, False])
def test_both_figures_show_all_of_a_prompt_and_miss_no_letter(has_font, fonts, tmp_path, monkeypatch):
    fonts += [font_with_a_dog(tmp_path / "dog.ttf")] * has_font
    figures, savefig = {}, matplotlib.figure.Figure.savefig

    def watched(figure, *given, metadata, **more):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Glyph .* missing|constrained_layout not applied")
            savefig(figure, *given, metadata=metadata, **more)
        figures[metadata["Software"]] = figure

    monkeypatch.setattr(matplotlib.figure.Figure, "savefig", watched)
    train(tmp_path / "run", SAMPLES + "--num_validation_images 1", "--validation_prompt", LONG)
    compare.main(compare.parse_args([str(tmp_path / "run"), "--steps", "2", "--strengths", "1"]))
    assert len(figures) == 2
    for figure in figures.values():
        figure.draw_without_rendering()
        (text,) = (each for each in figure.findobj(matplotlib.text.Text) if "WIDE" in each.get_text())
        assert "".join(text.get_text().split()) == "".join(LONG.split()).replace("犬", "犬" if has_font else "\\u72ac")
        box = text.get_window_extent()
        assert figure.bbox.contains(box.x0, box.y0) and figure.bbox.contains(box.x1, box.y1)
        assert not any(box.overlaps(axes.bbox) for axes in figure.axes)
