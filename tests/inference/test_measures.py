"""Each measure equals its definition, computed from all derivations with uncached forward passes."""

import math
from copy import deepcopy
from itertools import chain

import numpy as np
import pytest
import torch

from hf_syntax import InputError, Scorer, SETConfig, SETForCausalLM, TreeActionTokenizer
from hf_syntax.inference.measures import CAUSAL_MEASURES, TREE_MEASURES
from hf_syntax.inference.search.settings import BeamSettings
from tests.support.causal_lm import BYTE_TOKENIZER, make_tiny_causal_lm
from tests.support.frozen import (
    ORDERS,
    TREES,
    enumerate_derivations,
    get_backbone,
    make_tiny_frozen_set,
    save_tiny_backbone,
)
from tests.support.scoring import NARROW_BEAM, SENTENCES, compute_next_token_probabilities
from tests.support.set_models import pad_rows
from tests.support.tiny import DEVICES

ALL_MEASURES = (*CAUSAL_MEASURES, *TREE_MEASURES)
NUMERIC_MEASURES = [name for name in ALL_MEASURES if name != "parses"]
KINDS = ("set", "txl-trees", "backbone", "frozen")
WORDS = ["I", "go", "said"]
GIVEN_TREES = ["(S (NP I) (S go said))", "(S (NP I) (S go) said)", "(S (NP I go) said)"]


def make_model(kind, action_order="top-down", **backbone_sizes):
    if kind == "frozen":
        return make_tiny_frozen_set(action_order)
    if kind.startswith("backbone"):
        tokenizer = TreeActionTokenizer.from_backbone(BYTE_TOKENIZER, TREES, action_order=action_order)
        architecture = "txl-words" if kind == "backbone words" else "set"
        backbone = make_tiny_causal_lm(**backbone_sizes)
        model = SETForCausalLM.from_backbone(backbone, tokenizer, architecture=architecture)
        torch.nn.init.normal_(model.lm_head.kinds.weight, std=0.01)
        return model.eval(), tokenizer
    tokenizer = TreeActionTokenizer.train(TREES, 285, action_order=action_order)
    sizes = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 16}
    torch.manual_seed(0)
    model = SETForCausalLM(SETConfig.for_tokenizer(tokenizer, architecture=kind, **sizes))
    for name, weight in model.named_parameters():
        torch.nn.init.normal_(weight, mean=float("norm.weight" in name), std=0.3)
    return model.eval(), tokenizer


def encode_words(tokenizer):
    return tokenizer.encode_segments(["I", " go", " said"] if tokenizer.has_natural_spacing else WORDS)


def compute_entropy(probs):
    return torch.special.entr(probs).sum(-1) / math.log(2)


@torch.no_grad()
def compute_reference_measures(model, prefixes, word_ids, layer):
    """Return the measures of the word that ends all `prefixes`, their log-probabilities and their sum."""
    config, input_ids = model.config, pad_rows(prefixes)
    rows, ends = torch.arange(len(prefixes)), torch.tensor(list(map(len, prefixes))) - 1
    is_token = torch.arange(input_ids.shape[1]) <= ends[:, None]
    output = model(input_ids, is_token, output_hidden_states=True, output_attentions=True)
    log_probs = output.logits.double().log_softmax(2)
    steps = log_probs[:, :-1].gather(2, input_ids[:, 1:, None])[..., 0].where(is_token[:, 1:], 0)
    posterior = steps.sum(1).softmax(0)

    subword_count = config.backbone_vocab_size or config.first_opening_id
    subword_ids = [index for index in range(subword_count) if index != config.eos_token_id]
    starts = ends - len(word_ids)
    lexical = sum(steps[rows, starts + offset] for offset in range(len(word_ids)))
    lexical -= log_probs[rows, starts][:, subword_ids].logsumexp(1)
    next_probs = log_probs[rows, ends].exp()
    if config.frozen_backbone:  # With only the action "subword", the next token is that of the drawn class.
        shifting_model = deepcopy(model)
        shifting_model.lm_head.kinds.bias.data[0] = 50
        next_probs = shifting_model(input_ids, is_token).logits[rows, ends].double().softmax(1)

    def count_last_nonterminals(ids):
        before = ids[: -len(word_ids)][::-1]
        return next(count for count, token_id in enumerate(before) if token_id < config.first_opening_id)

    def average(values):
        return (posterior @ torch.as_tensor(values).double()).numpy()

    return steps.sum(1), {
        "lexical_surprisal": -average(lexical) / math.log(2),
        "entropy": compute_entropy(posterior @ next_probs).item(),
        "parse_entropy": compute_entropy(posterior).item(),
        "action_count": average(list(map(count_last_nonterminals, prefixes))),
        "open_nonterminals": average(
            [
                sum((index in config.opening_ids) - (index in config.closing_ids) for index in ids)
                for ids in prefixes
            ]
        ),
        "attention_entropy": average(compute_entropy(output.attentions[-1][rows, :, ends]).mean(1)),
        "hidden_state": average(output.hidden_states[layer][rows, ends]),
    }


def assert_matches_reference(output, model, tokenizer, prefixes_by_word, layer=-1):
    previous_log_prob = 0.0
    for index, (prefixes, word_ids) in enumerate(zip(prefixes_by_word, encode_words(tokenizer), strict=True)):
        log_probs, expected = compute_reference_measures(model, prefixes, word_ids, layer)
        expected["surprisal"] = (previous_log_prob - log_probs.logsumexp(0).item()) / math.log(2)
        expected["syntactic_surprisal"] = expected["surprisal"] - expected["lexical_surprisal"]
        previous_log_prob = log_probs.logsumexp(0).item()
        for name in NUMERIC_MEASURES:
            assert output.measures[name][index] == pytest.approx(expected[name], abs=2e-3), (name, index)
        assert output.measures["syntactic_surprisal"][index] > -1e-3  # It is a relative entropy.
        parses, best = output.measures["parses"][index], log_probs.softmax(0).topk(min(3, len(prefixes)))
        assert [parse["probability"] for parse in parses] == pytest.approx(best.values.tolist(), abs=1e-4)
        assert parses[0]["tree"] == tokenizer.decode_tree(prefixes[best.indices[0]])


@pytest.mark.parametrize("action_order", ORDERS)
@pytest.mark.parametrize("kind", KINDS)
def test_measures_with_wide_beam_match_exhaustive_enumeration(kind, action_order):
    model, tokenizer = make_model(kind, action_order)
    layer = 1 if action_order == "top-down" else -1
    options = {"beam": 9000, "word_beam": 9000, "max_openings": 1, "layer": layer}
    scorer = Scorer(model, tokenizer, word_boundaries=False, measures=ALL_MEASURES, **options)
    (output,) = scorer.surprisal(" ".join(WORDS))
    words = encode_words(tokenizer)
    opening_ids = [
        index for index in model.config.opening_ids if tokenizer.brackets[index].text in ("S", "NP")
    ]
    shiftable, _ = enumerate_derivations(model.config, words, opening_ids, 1)
    prefixes = [[prefix + word for prefix in group] for group, word in zip(shiftable, words, strict=False)]
    assert len(prefixes[-1]) > 10
    assert_matches_reference(output, model, tokenizer, prefixes, layer)


@pytest.mark.parametrize("tree_count", [1, 3])
@pytest.mark.parametrize("action_order", ORDERS)
@pytest.mark.parametrize("kind", KINDS)
def test_measures_with_given_trees_match_their_prefixes(kind, action_order, tree_count, tmp_path):
    model, tokenizer = make_model(kind, action_order)
    trees = GIVEN_TREES[:tree_count]
    (tmp_path / "trees.txt").write_text("\n".join(["(S (S I) (NP go) left)", *trees, trees[0]]))
    scorer = Scorer(model, tokenizer, word_boundaries=False, measures=ALL_MEASURES, beam=1, word_beam=1)
    _, output = scorer.surprisal(["I go left", " ".join(WORDS)], trees=tmp_path / "trees.txt")

    sequences, prefixes = list(map(tokenizer.encode_tree, trees)), []
    for word_count in (1, 2, 3):
        token_count = sum(map(len, encode_words(tokenizer)[:word_count]))
        ends = [
            np.flatnonzero(np.array(ids) < model.config.first_opening_id)[token_count] for ids in sequences
        ]
        prefixes.append(
            [list(ids) for ids in {tuple(ids[: end + 1]) for ids, end in zip(sequences, ends, strict=True)}]
        )
    assert_matches_reference(output, model, tokenizer, prefixes)
    assert sorted(tree.tree for tree in output.trees) == sorted(trees)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", KINDS)
def test_measures_are_independent_of_later_words_batch_and_other_measures(kind, device):
    model, tokenizer = make_model(kind, "left-corner")
    scorer = Scorer(model.to(device), tokenizer, measures=ALL_MEASURES, **NARROW_BEAM)
    outputs = scorer.surprisal(SENTENCES[:4])
    for output, plain in zip(
        outputs, Scorer(model, tokenizer, **NARROW_BEAM).surprisal(SENTENCES[:4]), strict=True
    ):
        assert output.surprisals == pytest.approx(plain.surprisals, abs=1e-3)
        parts = np.add(output.measures["syntactic_surprisal"], output.measures["lexical_surprisal"])
        assert parts == pytest.approx(output.surprisals, abs=1e-6)
        (expected,) = scorer.surprisal(" ".join(output.words[:2]))
        for name in NUMERIC_MEASURES:
            assert np.array(output.measures[name][:2]) == pytest.approx(
                np.array(expected.measures[name]), abs=2e-3
            )


@pytest.mark.parametrize("action_order", ORDERS)
@pytest.mark.parametrize("kind", ["set", "frozen"])
def test_given_trees_in_document_have_scores_of_reranking(kind, action_order, tmp_path):
    model, tokenizer = make_model(kind, action_order)
    model.config.trained_on_documents = kind == "set"
    proposals = [GIVEN_TREES, ["(S (S I) (NP go) left)"], GIVEN_TREES]
    (tmp_path / "trees.txt").write_text("\n".join(chain(*proposals)))
    scorer, document = Scorer(model, tokenizer), [WORDS, ["I", "go", "left"], WORDS]
    outputs = scorer.surprisal(map(" ".join, document), "document", tmp_path / "trees.txt")
    for output, expected in zip(outputs, scorer.word_scorer.rerank([document], proposals), strict=True):
        assert dict(output.trees) == pytest.approx(dict(expected), abs=1e-3)


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        ("frozen", {}, (100, 10, 5)),
        ("set", {}, (100, 100, 100)),
        ("backbone", {"beam": 30, "fast_track": 2}, (30, 30, 2)),
    ],
)
def test_scorer_without_lookahead_keeps_every_hypothesis_of_beam(kind, options, expected):
    assert Scorer(*make_model(kind), **options).word_scorer.settings == BeamSettings(*expected)


@pytest.mark.parametrize("memory_budget", [0, 20_000, 10**9])  # For no, some and all distributions
def test_frozen_entropy_in_long_document_matches_backbone_without_reweighting(memory_budget, monkeypatch):
    monkeypatch.setattr("hf_syntax.inference.search.frozen.get_memory_budget", lambda _: memory_budget)
    model, tokenizer = make_tiny_frozen_set(backbone_directory=save_tiny_backbone(n_positions=8))
    model.lm_head.classes.weight.data.zero_()
    document = ["The old ferry left the harbour at dawn.", "She said that it did."]
    actual, expected = (
        [value for output in scorer.surprisal(document, "document") for value in output.measures["entropy"]]
        for scorer in (
            Scorer(model, tokenizer, measures="entropy", **NARROW_BEAM),
            Scorer(get_backbone(model), BYTE_TOKENIZER, measures="entropy"),
        )
    )
    assert actual == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("kind", ["gpt2", "bloom", "txl-words", "backbone words"])
@torch.no_grad()
def test_causal_measures_match_uncached_forward_pass(kind):
    is_set = "words" in kind
    model, tokenizer = make_model(kind) if is_set else (make_tiny_causal_lm(kind), BYTE_TOKENIZER)
    texts = ["The old ferry left", "The old Größe", "I"]
    outputs = Scorer(model, tokenizer, measures=CAUSAL_MEASURES, layer=1).surprisal(texts)
    for text, output in zip(texts, outputs, strict=True):
        for index in range(len(output.words)):
            words = text.split()[: index + 1]
            input_ids = (
                tokenizer.encode_words(words)[:-1] if is_set else [0, *tokenizer(" ".join(words)).input_ids]
            )
            entropy = compute_entropy(compute_next_token_probabilities(model, input_ids)).item()
            states = model(torch.tensor([input_ids]), output_hidden_states=True).hidden_states[1][0, -1]
            assert output.measures["entropy"][index] == pytest.approx(entropy, abs=1e-3)
            assert output.measures["hidden_state"][index] == pytest.approx(states.numpy(), abs=1e-3)


@pytest.mark.parametrize("kind", ["backbone", "backbone words"])
def test_fine_tuned_backbone_scores_text_beyond_its_context_in_windows(kind):
    model, tokenizer = make_model(kind, n_positions=13)
    model.config.trained_on_documents = True
    scorer = Scorer(model, tokenizer, measures=["surprisal", "entropy"], **NARROW_BEAM)
    assert len(tokenizer.pieces("the")) == len(tokenizer.pieces("a")) == 1
    words = ["the", "a", "a", "the", "a"] * 6
    (output,) = scorer.surprisal(" ".join(words))
    windows = scorer.surprisal([" ".join(words[start : start + 12]) for start in (0, 6, 12, 18)])
    for name, values in output.measures.items():
        expected = chain(windows[0].measures[name], *(window.measures[name][6:] for window in windows[1:]))
        assert values == pytest.approx(list(expected), abs=1e-3)

    document = [" ".join(words[start : start + 5]) for start in range(5)]
    outputs = scorer.surprisal(document, "document")
    for index in range(1, 5):  # Each window has one sentence of context.
        expected = scorer.surprisal(document[index - 1 : index + 1], "document")[1]
        assert outputs[index].surprisals == pytest.approx(expected.surprisals, abs=1e-3)


@pytest.mark.parametrize("kind", ["frozen", "set"])
def test_text_without_spaces_has_a_value_for_each_word(kind):
    model, tokenizer = make_model(kind, "left-corner")
    output, raw_output = (
        Scorer(model, tokenizer, measures=ALL_MEASURES, word_boundaries=flag, **NARROW_BEAM).surprisal(
            "猫が魚を食べた"
        )[0]
        for flag in (True, False)
    )
    assert "".join(output.words) == "猫が魚を食べた"
    assert {len(values) for values in output.measures.values()} == {len(output.words)} != {1}
    if kind == "frozen":  # No token signals a boundary.
        assert output.surprisals == pytest.approx(raw_output.surprisals, abs=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"measures": ["surprisal", "action_count"]}, "no measure 'action_count'"),
        ({"measures": "suprisal"}, "must be one or more of"),
        ({"measures": []}, "must be one or more of"),
        ({"measures": "hidden_state", "layer": 3}, r"`layer` \(3\) must be from -3 to 2"),
        ({"measures": "pseudo_log_likelihood"}, "not an encoder"),
    ],
)
def test_scorer_with_unsupported_measure_raises(options, message):
    with pytest.raises(InputError, match=message):
        Scorer(make_tiny_causal_lm(), BYTE_TOKENIZER, **options)
