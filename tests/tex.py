"""Compiles tables in LaTeX's article, whose text is 345 pt wide."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest


def faults(*files):
    """TeX's errors, and what is too wide or too tall, in a float and outside one."""
    if not shutil.which("pdflatex"):
        pytest.skip("pdflatex is not installed")
    inputs = [rf"\input{{{Path(file).resolve()}}}" for file in files]
    floats = [
        rf"\begin{{table}}\centering \caption{{A}} {each} \end{{table}}\clearpage"
        for each in inputs
    ]
    body = "\n\n".join(inputs + floats)
    start = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    Path("article.tex").write_text(f"{start}\n{body}\n\\end{{document}}\n")
    line = ["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "article.tex"]
    log = subprocess.run(line, capture_output=True, text=True, errors="replace").stdout
    return re.findall(r"^(?:Overfull|!|No pages|.*Float too large).*", log, re.MULTILINE)
