"""The optional dependencies. setup.cfg has the same extras."""

from importlib.util import find_spec

from ..errors import InputError

EXTRAS = {  # by importable module
    "icu4py": "icu",
    "matplotlib": "plot",
    "nltk": "downstream",
    "python_calamine": "spreadsheets",
    "scipy": "downstream",
    "statsmodels": "reading-times",
    "trl": "trl",
    "wordfreq": "reading-times",
}


def require_module(module_name: str, feature: str) -> None:
    """Raise `InputError`, naming the extra, if an optional dependency is not installed.

    Args:
        module_name: A key of `EXTRAS`. Import the module with `lazy`, and call this before any long work.
        feature: What needs it, as the subject of the message.
    """
    if find_spec(module_name) is None:
        extra = EXTRAS[module_name]
        raise InputError(
            f"{feature} requires {module_name}; install hf-syntax with its `{extra}` extra, as with"
            f' `pip install ".[{extra}]"` in a clone'
        )
