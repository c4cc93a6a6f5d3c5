"""Extraction of code blocks from the documentation."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def extract_code_blocks(language, *pages):
    texts = ((ROOT / page).read_text() for page in pages)
    pattern = rf"```{language}\n(.*?)```"
    return [code for text in texts for code in re.findall(pattern, text, re.DOTALL)]


def extract_python_examples(*pages):
    """Return the Python examples of `pages` as one script."""
    return "\n".join(extract_code_blocks("python", *pages))
