import unicodedata
from random import Random

import pytest

from hf_syntax.corpora.dependency.sentence import SurfaceToken
from hf_syntax.corpora.dependency.treebank import read_treebank
from hf_syntax.corpora.token_rules import TokenRules
from tests.support.tiny import get_shared_path


def learn_rules(*sentences, language="en"):
    """In a sentence, `|` separates tokens without a space, and `form=a+b` is a multiword token."""
    examples = []
    for sentence in sentences:
        chunks = [[item.partition("=") for item in chunk.split("|")] for chunk in sentence.split()]
        text = " ".join("".join(form for form, _, _ in chunk) for chunk in chunks)
        tokens = [
            SurfaceToken(form, tuple((words or form).split("+")))
            for chunk in chunks
            for form, _, words in chunk
        ]
        examples.append((text, tokens))
    return TokenRules.from_sentences(examples, language)


def split_text(rules, text, language="en"):
    return ["+".join(token.words) for token in rules.split_text(text, language)]


ENGLISH_RULES = learn_rules(
    "I don't=do+n't e-mail well|-|known men|.",
    "We can't=ca+n't e-mail long|-|term plans|.",
    "He isn't=is+n't a hard|-|won ally|, cannot=can+not|.",
)


def test_clitic_rule_expands_unseen_token_in_its_spelling():
    assert split_text(ENGLISH_RULES, "They WOULDN’T, Cannot go.") == [
        "They",
        "WOULD+N’T",
        ",",
        "Can+not",
        "go",
        ".",
    ]
    assert "don't" not in ENGLISH_RULES.expansions


@pytest.mark.parametrize(
    "emoji", ["\U0001f469\u200d\U0001f527", "\U0001f44d\U0001f3fd", "\u2764\ufe0f", "\U0001f1e9\U0001f1ea"]
)
def test_grapheme_cluster_is_not_split(emoji):
    assert split_text(ENGLISH_RULES, f"Nice {emoji}{emoji}!") == ["Nice", emoji, emoji, "!"]


def test_boundary_exception_applies_only_after_its_word():
    assert split_text(ENGLISH_RULES, "E-mails far-off") == ["E-mails", "far", "-", "off"]


def test_treebank_without_multiword_tokens_keeps_clitics_as_tokens():
    rules = learn_rules("I do|n't go|.", "We ca|n't go|.")
    assert split_text(rules, "I don't go.") == ["I", "do", "n't", "go", "."]


def test_contraction_gets_majority_expansion_and_case():
    rules = learn_rules("zum=zu+dem A|-|B am", "zum=zu+dem C|-|D am am=an+dem übers=über+das", language="de")
    assert split_text(rules, "Zum ZUM am Bahn-Hof u\u0308bers", "de") == [
        *("Zu+dem", "ZU+DEM", "am", "Bahn", "-", "Hof", "über+das")
    ]


@pytest.mark.parametrize("seed", range(20))
def test_tokens_of_random_text_spell_it_in_any_normalization_form(seed):
    parts = ["n't", "é", "do", "-", ".", " ", "'", "e", "İ", "1", "\u200b", "’", "cannot"]
    text = " ".join("".join(Random(seed).choices(parts, k=30)).split())
    composed, decomposed = (
        ENGLISH_RULES.split_text(unicodedata.normalize(form, text), "en") for form in ("NFC", "NFD")
    )
    assert "".join(token.form for token in composed) == text.replace(" ", "")
    assert all(word for token in composed for word in token.words)
    assert [unicodedata.normalize("NFC", token.form) for token in decomposed] == [
        token.form for token in composed
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "language"), [("ud-ewt", "en"), ("ud-german-gsd", "de")])
def test_learned_rules_reproduce_more_dev_sentences_than_language_rules(name, language):
    train, dev = (read_treebank(get_shared_path(name), split) for split in ("train", "dev"))
    learned = TokenRules.from_sentences(((item.text, item.tokens) for item in train), language)
    learned_errors, default_errors = (
        sum(rules.split_text(item.text, language) != item.tokens for item in dev)
        for rules in (learned, TokenRules())
    )
    assert learned_errors < default_errors / 2
