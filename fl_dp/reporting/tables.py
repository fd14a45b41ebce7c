"""Tables as text and as LaTeX, in which users' text stays text."""

import math
from pathlib import Path

import pandas as pd

_LATEX = str.maketrans(
    {
        **{symbol: f"\\{symbol}" for symbol in "&%$#_{}"},
        **{symbol: f"{{{symbol}}}" for symbol in "[]*"},  # after \\, these would be its options
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "ε": r"$\varepsilon$",
        "Δ": r"$\Delta$",
        "α": r"$\alpha$",
        "±": r"$\pm$",
        "≤": r"$\le$",
        "≥": r"$\ge$",
        "−": "$-$",
        "\n": " ",
    }
)


def shown(cell: object) -> str:
    if isinstance(cell, float):
        return (
            "undefined" if math.isnan(cell) else f"{cell:.4g}" if abs(cell) < 1e4 else f"{cell:.0f}"
        )
    return "" if cell is None else str(cell)


def write_latex(table: pd.DataFrame, path: Path) -> None:
    """A tabular with booktabs rules."""
    header, *body = (
        " & ".join(shown(cell).translate(_LATEX) for cell in row) + r" \\"
        for row in (table.columns, *table.itertuples(index=False))
    )
    columns = "".join("r" if kind.kind in "if" else "l" for kind in table.dtypes)
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *body]
    path.write_text("\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""]), encoding="utf-8")
