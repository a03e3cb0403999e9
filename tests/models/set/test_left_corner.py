import random

import pytest
import torch
from torch.testing import assert_close

from hf_syntax import InputError, SETConfig, TreeActionTokenizer, encode_trees
from hf_syntax.corpora.constituency.brackets import parse_tree
from hf_syntax.inference.search.beam_search import BeamSearch
from hf_syntax.inference.search.settings import BeamSettings
from hf_syntax.models.set.transitions import TransitionSystem
from tests.support.backbone import SAMPLE_TREES
from tests.support.causal_lm import BYTE_TOKENIZER
from tests.support.frozen import enumerate_derivations, score_uncached
from tests.support.set_models import (
    BOS_ID,
    CONTINUATION_IDS,
    EOS_ID,
    OPENING_IDS,
    TREE_VARIANTS,
    VARIANTS,
    VOCABULARY_CONFIG,
    WORD_IDS,
    collate_rows,
    compute_gradients,
    compute_reference_logits,
    compute_reference_loss,
    make_tiny_set,
    pad_rows,
    reorder_left_corner,
    sample_tree,
)

TOKENIZERS = {
    "trained": TreeActionTokenizer.train(SAMPLE_TREES, 400, action_order="left-corner"),
    "backbone": TreeActionTokenizer.from_backbone(BYTE_TOKENIZER, SAMPLE_TREES, action_order="left-corner"),
}


def make_left_corner_set(variant="set"):
    return make_tiny_set(**VARIANTS[variant], action_order="left-corner")


def sample_left_corner_tree(rng):
    """Sample a tree in which words have up to three tokens."""
    token_ids = []
    for token_id in sample_tree(rng, 3):
        token_ids += [token_id, *rng.choices(CONTINUATION_IDS, k=rng.randint(0, 2) * (token_id in WORD_IDS))]
    return reorder_left_corner(token_ids)


@pytest.mark.parametrize("variant", TREE_VARIANTS)
def test_left_corner_loss_and_gradients_match_reference(variant):
    model, rng = make_left_corner_set(variant).double(), random.Random(1)
    rows = [sample_left_corner_tree(rng) for _ in range(3)]
    rows.append(rows[0] + rows[1][1:])  # a document
    loss, expected = model(**collate_rows(model, rows)).loss, compute_reference_loss(model, rows)
    assert_close(loss, expected)
    assert_close(compute_gradients(model, loss), compute_gradients(model, expected))


@pytest.mark.parametrize("chunk_length", [1, 4])
@pytest.mark.parametrize("variant", TREE_VARIANTS)
def test_left_corner_cached_logits_match_reference(variant, chunk_length):
    model, row, cache, parts = (
        make_left_corner_set(variant),
        sample_left_corner_tree(random.Random(5)),
        None,
        [],
    )
    with torch.no_grad():
        for chunk in torch.tensor([row]).split(chunk_length, 1):
            output = model(chunk, cache=cache, use_cache=True)
            cache = output.cache
            parts.append(output.logits[0])
        assert_close(torch.cat(parts), compute_reference_logits(model, row), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("variant", ["set", "txl-trees"])
def test_left_corner_wide_beam_matches_exhaustive_enumeration(variant):
    model, words = make_left_corner_set(variant), [(8,), (9, 4), (10,)]
    settings = BeamSettings(beam=9000, word_beam=9000, max_openings=1)
    (beams,) = BeamSearch(model, settings, [[words]], [BOS_ID], OPENING_IDS[2:])
    shiftable, (*_, trees) = enumerate_derivations(model.config, words, OPENING_IDS[:2], 1)
    expected = [
        score_uncached(model, [[*prefix, *word] for prefix in prefixes])[0].logsumexp(0).item()
        for prefixes, word in zip(shiftable, words, strict=False)
    ]
    assert torch.tensor(beams.compute_word_log_probs()).cumsum(0).tolist() == pytest.approx(
        expected, abs=1e-4
    )
    assert beams.compute_log_prob() == pytest.approx(
        score_uncached(model, trees)[0].logsumexp(0).item(), abs=1e-4
    )
    assert sorted([BOS_ID, *tree.actions, EOS_ID] for tree in beams.get_hypotheses()) == sorted(trees)


@pytest.mark.parametrize("seed", range(5))
def test_left_corner_narrowest_beam_completes_every_sentence(seed):
    model, rng = make_left_corner_set(), random.Random(seed)
    with torch.no_grad():  # A model that prefers nonterminals would exhaust `max_openings`.
        model.lm_head.bias[OPENING_IDS.start :] += rng.uniform(0, 8)
    documents = [[[(rng.choice(WORD_IDS),) for _ in range(count)]] for count in (1, 2, 6)]
    for beams in BeamSearch(model, BeamSettings(1, 1, 0, rng.randint(1, 3)), documents, [BOS_ID]):
        (tree,) = beams.get_hypotheses()
        expected = score_uncached(model, [[BOS_ID, *tree.actions, EOS_ID]])[0].item()
        assert tree.log_prob == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("max_new_tokens", [3, 4, 5, 9, 30])
def test_left_corner_generate_completes_one_tree_within_limit(max_new_tokens):
    model = make_left_corner_set()
    system = TransitionSystem.from_config(model.config)
    output = model.generate(
        do_sample=True, num_return_sequences=40, max_new_tokens=max_new_tokens, top_k=None
    )
    rows = [row[: row.index(EOS_ID)] if EOS_ID in row else row for row in output.tolist()]
    system.check_brackets(pad_rows(rows))
    assert system.get_legal_actions(system.apply_actions(pad_rows(rows))).can_end.all()
    for row in rows:
        levels = system.compute_levels(torch.tensor([row]))[0].tolist()
        assert [
            token_id
            for token_id, level in zip(row, levels, strict=True)
            if not level and token_id in WORD_IDS
        ] in ([], row[1:2])


@pytest.mark.parametrize(
    "token_ids", [[BOS_ID, 14, 8, 17], [BOS_ID, 8, 14, 15, 18, 17], [BOS_ID, 8, 14, 17, EOS_ID, 14]]
)
def test_left_corner_opening_without_first_child_raises(token_ids):
    input_ids = torch.tensor([token_ids])
    with pytest.raises(ValueError, match="must follow its first child"):
        make_left_corner_set()(input_ids, labels=input_ids)


def test_config_left_corner_without_trees_raises():
    with pytest.raises(ValueError, match="'txl-words' has no trees"):
        SETConfig(**VOCABULARY_CONFIG, architecture="txl-words", action_order="left-corner")


@pytest.mark.parametrize("name", TOKENIZERS)
def test_left_corner_tokenizer_round_trips_trees_after_saving(name, tmp_path):
    TOKENIZERS[name].save_pretrained(tmp_path)
    tokenizer = TreeActionTokenizer.from_pretrained(tmp_path)
    assert [tokenizer.decode_tree(tokenizer.encode_tree(tree)) for tree in SAMPLE_TREES] == SAMPLE_TREES
    actual = tokenizer.decode(tokenizer.encode_tree("(S (NP the dog) (VP barked))"))
    assert actual.split()[1:] == ["the", "(NP", "dog", "NP)", "(S", "barked", "(VP", "VP)", "S)", "</s>"]


def test_left_corner_prefix_with_pending_opening_raises():
    tokenizer = TOKENIZERS["trained"]
    prefix = "(S (NP the dog) (VP saw"
    assert parse_tree(
        tokenizer.decode_tree(tokenizer.encode_prefix(prefix)), allow_incomplete=True
    ) == parse_tree(prefix, allow_incomplete=True)
    with pytest.raises(InputError, match=r"`\(VP` follows its first child"):
        tokenizer.encode_prefix("(S (NP the dog) (VP")


def test_left_corner_document_ends_each_tree_with_end_token():
    tokenizer, rows = TOKENIZERS["trained"], [{"tree": tree, "document": "a"} for tree in SAMPLE_TREES[:2]]
    (example,) = encode_trees(rows, tokenizer, documents=True)
    first, second = map(tokenizer.encode_tree, SAMPLE_TREES[:2])
    assert example["input_ids"].tolist() == first + second[1:]
