import random

import pytest

from hf_syntax.corpora.conventions import WordConventions
from hf_syntax.corpora.parser_input import split_words


@pytest.mark.parametrize(
    ("treebank", "expected"),
    [
        ("`` a well-known man '' .", "`` Do n't , '' a well-known e-mail 's ( ` hi ' ) ."),
        ('" a b - c d - e f - g e-mail e-book', "\" Do n't , \" a well - known e-mail 's ( ' hi ' ) ."),
        ("“ a - b", "\" Do n’t , ” a well - known e - mail 's ( ' hi ' ) ."),
    ],
)
def test_split_words_inferred_conventions_match_treebank(treebank, expected):
    text = "\"Don’t,” a well-known e-mail's ('hi')."
    words, token_counts = split_words(text, WordConventions.from_sentences([treebank.split()]), "en")
    assert words.normalized == expected.split()
    assert len(token_counts) == words.word_count == 5 and sum(token_counts) == len(words.forms)


def test_split_chunk_random_chunk_preserves_characters():
    rng, conventions = random.Random(0), WordConventions(splits_hyphens=False, quotes="penn")
    for _ in range(300):
        chunk = "".join(
            rng.choices(["a", "n't", "-", "“", "'", ".", "(", "é", "9", "U.S."], k=rng.randint(1, 7))
        )
        words = conventions.split_chunk(chunk)
        assert "".join(words) == chunk and all(conventions.normalize_quotes(words))
