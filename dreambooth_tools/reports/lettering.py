"""A user's text in a figure: whole, and with no letter shown as a box."""

import unicodedata
from contextlib import suppress
from functools import cache
from typing import Any

MAIN_FONT = "DejaVu Sans"  # it comes with matplotlib


def has_letter(font_file: str, letter: str) -> bool:
    from matplotlib import font_manager

    with suppress(OSError, RuntimeError):  # a damaged font, or one of bitmaps
        font = font_manager.get_font(font_file)
        return font.scalable and "Last Resort" not in font.family_name and bool(font.get_char_index(ord(letter)))
    return False


@cache
def installed_fonts() -> list[str]:
    """matplotlib's own list is made once, and lacks the fonts that were installed since."""
    from matplotlib import font_manager

    return sorted(font_manager.findSystemFonts(), key=lambda path: (len(path), path))


@cache
def font_for(letter: str) -> str | None:
    """The family of a font that has this letter."""
    from matplotlib import font_manager

    if letter.isspace() or has_letter(font_manager.findfont(MAIN_FONT), letter):
        return MAIN_FONT
    for path in installed_fonts():
        if has_letter(path, letter):
            with suppress(OSError, RuntimeError):
                font_manager.fontManager.addfont(path)
                return font_manager.get_font(path).family_name
    return None


def width_of(text: str) -> int:
    """In columns, of which a letter such as 犬 takes two."""
    return sum(2 if unicodedata.east_asian_width(letter) in ("W", "F") else 1 for letter in text)


def wrap(text: str, columns: int) -> list[str]:
    """Break a text between its words, or within one that is too long."""
    lines = [""]
    for word in text.split():
        if lines[-1] and width_of(f"{lines[-1]} {word}") > columns:
            lines.append("")
        for letter in f" {word}" if lines[-1] else word:
            if width_of(lines[-1] + letter) > columns:
                lines.append("")
            lines[-1] += letter
    return lines


def lettering(text: str, columns: int) -> tuple[list[str], dict[str, Any]]:
    """A text's lines, and the options with which matplotlib shows them. A letter that no font has is escaped."""
    shown = "".join(letter if font_for(letter) else ascii(letter)[1:-1] for letter in text)
    families = sorted({font_for(letter) or MAIN_FONT for letter in text} - {MAIN_FONT})
    return wrap(shown, columns), {"fontfamily": [MAIN_FONT, *families], "parse_math": False}
