"""Edit scripts, which turn lemmatization into classification.

A script is five tab-separated fields: a change of case, then the old and the new prefix, then the old and the
new suffix. `Gemacht` becomes `machen` by `lower`, `ge` to nothing, and `t` to `en`.
"""

from collections.abc import Callable
from difflib import SequenceMatcher
from functools import lru_cache

from ..normalization import normalize_nfc

# Among equally short scripts the first is chosen, so that `The` and `the` share one.
_CASE_FUNCTIONS: dict[str, Callable[[str], str]] = {
    "lower": str.lower,
    "keep": str,
    "title": str.capitalize,
    "upper": str.upper,
}


@lru_cache(maxsize=100_000)
def compute_edit_script(form: str, lemma: str) -> str:
    """Return the script that keeps the longest substring of `form` in turning it into `lemma`."""
    form, lemma = normalize_nfc(form), normalize_nfc(lemma)
    candidates = []
    for case, change_case in _CASE_FUNCTIONS.items():
        source = change_case(form)
        start, lemma_start, size = SequenceMatcher(None, source, lemma, autojunk=False).find_longest_match()
        affixes = (source[:start], lemma[:lemma_start], source[start + size :], lemma[lemma_start + size :])
        candidates.append((case, *affixes))
        if not any(affixes):
            break
    return "\t".join(min(candidates, key=lambda fields: sum(map(len, fields[1:]))))


def apply_edit_script(form: str, script: str) -> str | None:
    """Return the lemma, or None if `form` lacks the old prefix or suffix, or nothing would remain."""
    case, old_prefix, new_prefix, old_suffix, new_suffix = script.split("\t")
    source = _CASE_FUNCTIONS[case](normalize_nfc(form))
    stem = source.removeprefix(old_prefix)
    if not (source.startswith(old_prefix) and stem.endswith(old_suffix)):
        return None
    return (new_prefix + stem.removesuffix(old_suffix) + new_suffix).strip() or None
