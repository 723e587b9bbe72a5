"""A Markdown extension that writes each formula as MathML, which browsers draw themselves."""

import html
import re

from markdown import Extension
from markdown.postprocessors import Postprocessor
from math_core import LatexToMathML

FORMULA = re.compile(r'(?s)<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>')


def as_mathml(formula):
    tag, latex = formula[1], html.unescape(formula[2])
    mathml = LatexToMathML().convert_with_local_state(latex, displaystyle=tag == "div")
    return f'<{tag} class="formula">{mathml}</{tag}>'


class Formulas(Postprocessor):
    def run(self, text):
        return FORMULA.sub(as_mathml, text)


class MathML(Extension):
    def extendMarkdown(self, md):
        md.postprocessors.register(Formulas(md), "mathml", 0)
