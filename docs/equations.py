"""Turns the LaTeX between dollar signs into MathML, which browsers draw with no script and no outside host."""

import html
import re

from latex2mathml.converter import convert

_MARKED = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)


def _as_mathml(marked: re.Match[str]) -> str:
    mathml = convert(html.unescape(marked[2]), display="block" if marked[1] == "div" else "inline")
    if unknown := re.search(r"\\[A-Za-z]+", mathml):
        raise ValueError(f"{unknown[0]} cannot be drawn, in the equation {marked[2]}")
    # The converter marks these as variables, which get no space around them.
    mathml = mathml.replace("<mi>&#x0007E;</mi>", "<mo>&#x0223C;</mo>")
    return mathml.replace("<mi>log</mi>", '<mo lspace="0.17em" rspace="0.17em">log</mo>')


def on_page_content(content: str, **_) -> str:
    return _MARKED.sub(_as_mathml, content)
