import math
from itertools import accumulate

import numpy as np
import pytest
import torch

from hf_syntax import Scorer, SETConfig, SETForCausalLM, TreeActionTokenizer
from tests.support.backbone import TOKENIZER as BACKBONE_TOKENIZER
from tests.support.backbone import make_tiny_backbone_set
from tests.support.scoring import NARROW_BEAM, SENTENCES, compute_next_token_probabilities


def compute_boundary_surprisal(model, tokenizer, input_ids):
    """Return the surprisal, in bits, of a word boundary after `input_ids`."""
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    is_word_end = [
        token[0] in " ĠĊĉčċČ" or token_id in tokenizer.brackets or token_id == tokenizer.eos_token_id
        for token_id, token in enumerate(tokens)
    ]
    is_word_end[tokenizer.pad_token_id] = False
    return -math.log2(compute_next_token_probabilities(model, input_ids)[is_word_end].sum())


@pytest.mark.slow
@pytest.mark.parametrize("context", ["sentence", "document"])
def test_sequence_word_scorer_matches_uncached_reference(trained_set_directory, context):
    tokenizer = TreeActionTokenizer.from_pretrained(trained_set_directory)
    config = SETConfig.for_tokenizer(
        tokenizer, architecture="txl-words", hidden_size=8, segment_length=16, trained_on_documents=True
    )
    model, input_ids = SETForCausalLM(config).eval(), [tokenizer.bos_token_id]
    scorer = Scorer(model, tokenizer, pretokenized=True, word_boundaries=False)
    for text, output in zip(SENTENCES[:3], scorer.surprisal(SENTENCES[:3], context), strict=True):
        if context == "sentence":
            input_ids = [tokenizer.bos_token_id]
        expected = []
        for word_ids in (*map(tokenizer.pieces, text.split()), [tokenizer.eos_token_id]):
            expected.append(0)
            for token_id in word_ids:
                expected[-1] -= math.log2(compute_next_token_probabilities(model, input_ids)[token_id])
                input_ids.append(token_id)
        assert [*output.surprisals, output.total] == pytest.approx([*expected[:-1], sum(expected)], abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["set", "txl-words", "backbone"])
def test_word_boundary_correction_one_hypothesis_matches_reference(architecture, trained_set_directory):
    """With `word_beam=1`, the correction of each word is conditioned on a prefix of the final tree."""
    torch.manual_seed(0)
    model, tokenizer = make_tiny_backbone_set()[0].eval(), BACKBONE_TOKENIZER
    if architecture != "backbone":
        tokenizer = TreeActionTokenizer.from_pretrained(trained_set_directory)
        config = SETConfig.for_tokenizer(tokenizer, architecture=architecture, hidden_size=8)
        model = SETForCausalLM(config).eval()
    options, words = {"pretokenized": True, "word_beam": 1}, ["The", "oldest", "ferry", "left"]
    (raw,) = Scorer(model, tokenizer, word_boundaries=False, **options).surprisal(" ".join(words))
    (corrected,) = Scorer(model, tokenizer, **options).surprisal(" ".join(words))

    input_ids = tokenizer.encode_tree(raw.trees[0].tree) if raw.trees else tokenizer.encode_words(words)
    terminal_ends = [end for end, token_id in enumerate(input_ids, 1) if token_id not in tokenizer.brackets]
    boundary_surprisals = [
        compute_boundary_surprisal(model, tokenizer, input_ids[: terminal_ends[token_count]])
        for token_count in accumulate((len(tokenizer.pieces(word)) for word in words), initial=0)
    ]
    assert corrected.surprisals == pytest.approx(raw.surprisals + np.diff(boundary_surprisals), abs=1e-3)
    assert corrected.total == raw.total
    assert max(boundary_surprisals) > 0.01


@pytest.mark.slow
def test_rerank_beam_trees_reproduces_beam_scores(trained_set_directory):
    word_scorer = Scorer.from_pretrained(str(trained_set_directory), **NARROW_BEAM).word_scorer
    document = [["The", "dog", "(", "barked"], ["It", "left", "."], ["Oh"]]
    beams = [scores.trees for scores in word_scorer.score_documents([document])]
    proposals = [[tree for tree, _ in beam[::-1]] * 2 for beam in beams]  # Reversed and duplicated.
    for ranking, beam in zip(word_scorer.rerank([document], proposals), beams, strict=True):
        assert [tree for tree, _ in ranking] == [tree for tree, _ in beam]
        assert dict(ranking) == pytest.approx(dict(beam), abs=1e-3)


def test_tree_word_scorer_closed_vocabulary_trees_contain_input_words():
    tokenizer = TreeActionTokenizer.train(["(S (NP a) a)"], 200, closed_vocabulary=True)
    model = SETForCausalLM(SETConfig.for_tokenizer(tokenizer, hidden_size=8))
    (output,) = Scorer(model, tokenizer, **NARROW_BEAM).surprisal("a zebras")
    assert "zebras" in output.trees[0].tree
