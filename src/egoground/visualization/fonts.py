"""Font fallback, so that text in any script is rendered without missing glyphs."""

import unicodedata
from contextlib import suppress
from functools import cache

from anyascii import anyascii
from PIL import ImageFont, features

from egoground.visualization.text import replace_unprintable

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

SYSTEM_FONTS = (
    "DejaVuSans.ttf",
    "NotoSans-Regular.ttf",
    "NotoSansCJK-Regular.ttc",
    "Arial Unicode.ttf",
    "segoeui.ttf",
    "msyh.ttc",
    "malgun.ttf",
)
"""Fallback fonts on Linux, macOS and Windows. Pillow's default covers little more than ASCII."""
_MISSING_GLYPH = "\U0010ffff"


def select_font(text: str, font_size: int) -> tuple[str, Font]:
    """Return `text` as one line and a font that covers it, transliterating if no font does."""
    text = unicodedata.normalize("NFC", " ".join(replace_unprintable(text).split()))
    if not text.isascii() and (features.check("raqm") or not any(map(_needs_shaping, text))):
        for font_name in SYSTEM_FONTS:
            if all(_has_glyph(font_name, character) for character in set(text) - {" "}):
                return text, ImageFont.truetype(font_name, font_size)
    return anyascii(text), load_default_font(font_size)


def truncate_text(text: str, font_size: int, max_width_px: float) -> tuple[str, Font]:
    """Apply `select_font`, and truncate the text with an ellipsis to fit `max_width_px`."""
    text, font = select_font(text, font_size)
    if font.getlength(text) <= max_width_px:
        return text, font
    text = text[: int(4 * max_width_px / font_size)]
    while text and font.getlength(f"{text}...") > max_width_px:
        text = text[:-1]
    return f"{text}...", font


@cache
def load_default_font(font_size: int) -> Font:
    return ImageFont.load_default(font_size)


def _needs_shaping(character: str) -> bool:
    is_right_to_left = unicodedata.bidirectional(character) in ("R", "AL")
    return is_right_to_left or unicodedata.category(character)[0] == "M"


def _has_glyph(font_name: str, character: str) -> bool:
    font = _load_probe_font(font_name)
    if font is None:
        return False
    return bytes(font.getmask(character)) != bytes(font.getmask(_MISSING_GLYPH))


@cache
def _load_probe_font(font_name: str) -> Font | None:
    with suppress(OSError):
        return ImageFont.truetype(font_name, 16)
    return None
