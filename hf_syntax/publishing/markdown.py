"""Format Markdown in which the user's text stays literal."""

import re
from collections.abc import Iterable, Sequence


def format_code(text: object) -> str:
    """Format `text` as inline code on one line, so that it is not interpreted, even inside a table."""
    line = " ".join(str(text).split()).replace("|", r"\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"`{line}`" if fence == "`" else f"{fence} {line} {fence}"


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Format a table. Cells are not escaped, so pass the user's text through `format_code`."""
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))
