import random

import pytest
import torch
from torch.testing import assert_close
from transformers import GenerationConfig

from hf_syntax import SETConfig
from hf_syntax.models.set import modeling_set
from hf_syntax.models.set.generation import TreeConstraintLogitsProcessor
from tests.support.set_models import (
    BOS_ID,
    CONTINUATION_IDS,
    EOS_ID,
    LABEL_COUNT,
    OPENING_IDS,
    PAD_ID,
    VARIANTS,
    VOCABULARY_CONFIG,
    WORD_IDS,
    WORD_MARKER_ID,
    compute_reference_logits,
    make_tiny_set,
    pad_rows,
    sample_document,
    sample_tree,
)

STRATEGIES = {
    "greedy": {},
    "sampling": {"do_sample": True, "num_return_sequences": 3, "temperature": 2.0},
    "beam search": {"num_beams": 4, "num_return_sequences": 3},
    "beam sampling": {"num_beams": 3, "do_sample": True, "num_return_sequences": 2},
}
PROMPTS = [[BOS_ID], [BOS_ID, 14, 15, 8], [BOS_ID, 16, 14, 9, 4, 17, 15]]
parametrize_variants = pytest.mark.parametrize("overrides", VARIANTS.values(), ids=VARIANTS)
parametrize_strategies = pytest.mark.parametrize("strategy", STRATEGIES.values(), ids=STRATEGIES)


def is_complete_tree(row):
    """Whether `row` is `<s>` and exactly one well-formed tree, apart from padding and `</s>`."""
    token_ids = [token_id for token_id in row if token_id not in (PAD_ID, EOS_ID)]
    pending_closing_ids = []
    for previous_id, token_id, next_id in zip(token_ids, token_ids[1:], [*token_ids[2:], None], strict=False):
        if not pending_closing_ids and (previous_id != BOS_ID or token_id not in OPENING_IDS):
            return False
        if token_id in OPENING_IDS:
            pending_closing_ids.append(token_id + LABEL_COUNT)
        elif token_id > OPENING_IDS[-1]:
            if previous_id in OPENING_IDS or token_id != pending_closing_ids.pop():
                return False
        elif token_id == WORD_MARKER_ID:
            if next_id not in CONTINUATION_IDS:
                return False
        elif token_id in CONTINUATION_IDS:
            if not CONTINUATION_IDS[0] <= previous_id <= WORD_IDS[-1]:
                return False
        elif token_id not in WORD_IDS:
            return False
    return token_ids[0] == BOS_ID and len(token_ids) > 1 and not pending_closing_ids


def remove_special_tokens(row):
    return [token_id for token_id in row if token_id > EOS_ID]


@pytest.mark.slow
@parametrize_variants
@torch.no_grad()
def test_forward_with_cache_matches_reference(overrides, monkeypatch):
    monkeypatch.setattr(modeling_set, "MAX_CHUNK_LENGTH", 4)
    model, rng = make_tiny_set(**overrides), random.Random(3)
    rows = [sample_tree(rng, 3) for _ in range(3)]
    rows.append(rows[0])
    input_ids, cache, logits = pad_rows(rows, "left"), None, []
    for chunk in input_ids.tensor_split([6, 7, 8, 12, 13, 14, 15, 20], dim=1):
        output = model(chunk, cache=cache, use_cache=True)
        cache = output.cache
        logits.append(output.logits)
    assert cache.get_seq_length() == input_ids.shape[1]
    expected = torch.cat([compute_reference_logits(model, row) for row in rows])
    assert_close(torch.cat(logits, 1)[input_ids != PAD_ID], expected)


@pytest.mark.slow
@parametrize_variants
@parametrize_strategies
@pytest.mark.parametrize("well_formed", [True, False])
def test_generate_with_cache_matches_uncached(overrides, strategy, well_formed):
    model = make_tiny_set(**overrides).double()
    prompts = pad_rows(PROMPTS if model.config.has_trees else [[BOS_ID], [BOS_ID, 8, 4, 9]], "left")
    outputs = []
    for use_cache in (True, False):
        torch.manual_seed(0)
        options = {"well_formed": well_formed, "use_cache": use_cache, "max_new_tokens": 14}
        outputs.append(model.generate(prompts, attention_mask=prompts != PAD_ID, **options, **strategy))
    assert torch.equal(*outputs)
    if well_formed and model.config.has_trees:
        assert all(map(is_complete_tree, outputs[0].tolist()))


@pytest.mark.parametrize("num_beams", [1, 3])
def test_generate_with_padding_matches_unbatched(num_beams):
    model, prompts = make_tiny_set(), pad_rows(PROMPTS, "left")
    options = {"max_new_tokens": 12, "num_beams": num_beams}
    rows = model.generate(prompts, attention_mask=prompts != PAD_ID, **options).tolist()
    for prompt, actual in zip(PROMPTS, rows, strict=True):
        expected = model.generate(pad_rows([prompt]), **options)[0].tolist()
        assert remove_special_tokens(actual) == remove_special_tokens(expected)


@pytest.mark.parametrize("max_length", [4, 5, 6, pytest.param(7, marks=pytest.mark.slow)])
def test_tree_constraint_allows_exactly_the_trees_within_max_length(max_length):
    alphabet = [CONTINUATION_IDS[0], WORD_MARKER_ID, WORD_IDS[0], 14, 15, 17, 18]
    processor = TreeConstraintLogitsProcessor(SETConfig(**VOCABULARY_CONFIG), max_length)
    prefixes, finished_rows = [[BOS_ID]], []
    while prefixes and len(prefixes[0]) < max_length:
        allowed_mask = processor(torch.tensor(prefixes), torch.zeros(len(prefixes), 20)).isfinite()
        assert allowed_mask.any(1).all()
        assert not allowed_mask[:, [PAD_ID, BOS_ID, 3]].any()
        pairs = list(zip(prefixes, allowed_mask.tolist(), strict=True))
        finished_rows += [prefix for prefix, is_allowed in pairs if is_allowed[EOS_ID]]
        prefixes = [
            [*prefix, token_id]
            for prefix, is_allowed in pairs
            for token_id in alphabet
            if is_allowed[token_id]
        ]
    all_rows = (
        [BOS_ID, *token_ids]
        for length in range(2, max_length)
        for token_ids in torch.cartesian_prod(*[torch.tensor(alphabet)] * length).tolist()
    )
    assert sorted(finished_rows + prefixes) == sorted(filter(is_complete_tree, all_rows))


@pytest.mark.slow
@parametrize_strategies
@pytest.mark.parametrize("biased_id", [14, WORD_MARKER_ID, 8, 17, EOS_ID])
def test_generate_with_biased_model_completes_tree(strategy, biased_id):
    model = make_tiny_set()
    model.lm_head.bias.data[biased_id] = 30
    for max_new_tokens in (3, 4, 9):
        assert all(map(is_complete_tree, model.generate(max_new_tokens=max_new_tokens, **strategy).tolist()))


@pytest.mark.slow
def test_generate_without_length_limit_stops_after_512_tokens():
    model = make_tiny_set(num_hidden_layers=1)
    model.lm_head.bias.data[8] = 30
    assert model.generate().shape == (1, 513)


def test_generate_with_each_length_option_completes_tree_at_limit():
    model = make_tiny_set(num_hidden_layers=1)
    model.lm_head.bias.data[8] = 30
    outputs = [
        model.generate(max_length=9),
        model.generate(generation_config=GenerationConfig(max_new_tokens=8)),
        model.generate(input_ids=pad_rows([[BOS_ID, 14, 15]]), max_new_tokens=6),
    ]
    model.generation_config.max_length = 9
    for output_ids in [*outputs, model.generate()]:
        assert output_ids.shape == (1, 9)
        assert is_complete_tree(output_ids[0].tolist())


def test_generate_with_other_logits_processors_completes_tree():
    model = make_tiny_set()
    model.lm_head.bias.data[17:] = 30
    assert model.generate(max_new_tokens=30).shape[1] < 10
    row = model.generate(min_new_tokens=15, max_new_tokens=30)[0].tolist()
    assert is_complete_tree(row)
    assert len(row) > 16
    torch.manual_seed(0)
    prompt = pad_rows([[BOS_ID, 14, 14, 14]])
    output_ids = model.generate(prompt, no_repeat_ngram_size=1, do_sample=True, max_new_tokens=9)
    assert is_complete_tree(output_ids[0].tolist())


def test_generate_after_complete_tree_appends_only_eos():
    assert make_tiny_set().generate(pad_rows([[BOS_ID, 14, 8, 17]])).tolist() == [[BOS_ID, 14, 8, 17, EOS_ID]]


def test_generate_with_txl_words_returns_complete_words_and_samples_eos():
    model = make_tiny_set(architecture="txl-words")
    torch.manual_seed(0)
    rows = model.generate(do_sample=True, num_return_sequences=50, max_new_tokens=8).tolist()
    assert all(is_complete_tree([BOS_ID, 14, *row[1:], 17]) and max(row) <= WORD_IDS[-1] for row in rows)
    assert 0 < sum(EOS_ID in row for row in rows) < 50


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([14, 8], "must start with `bos_token_id`"),
        ([BOS_ID, 14, PAD_ID], "left-padded"),
        ([BOS_ID, 8], "outside any constituent"),
        ([BOS_ID, 14, 8, 18], "does not match"),
        ([BOS_ID, 14, 14, 14], "at least 4 new tokens, but the length limit allows 3"),
    ],
)
def test_generate_with_invalid_prompt_raises(prompt, message):
    with pytest.raises(ValueError, match=message):
        make_tiny_set().generate(pad_rows([prompt]), max_new_tokens=3)


@pytest.mark.slow
@torch.no_grad()
def test_cache_capacity_depends_on_stack_size_not_sequence_length():
    model, cache = make_tiny_set(num_hidden_layers=1), None
    document = sample_document(random.Random(0), 25)
    for token_id in document[:-1]:
        output = model(pad_rows([[token_id]] * 8), cache=cache, use_cache=True)
        cache = output.cache
    assert_close(output.logits[7, 0], model(pad_rows([document])).logits[0, -2])
    assert cache.prefixes.stacks.keys.slots.shape == (8, 2 + 25)
    assert len(document) > 300
    assert cache.pool.capacity < 120  # The eight identical rows share their keys.


def test_generate_with_prefilled_cache_matches_empty_cache():
    model, prompt = make_tiny_set(), pad_rows([PROMPTS[2]])
    with torch.no_grad():
        cache = model(prompt[:, :4], use_cache=True).cache
    expected = model.generate(prompt, max_new_tokens=9)
    assert torch.equal(model.generate(prompt, cache=cache, max_new_tokens=9), expected)


def test_generate_with_assisted_decoding_raises():
    with pytest.raises(ValueError, match="Assisted decoding requires"):
        make_tiny_set().generate(pad_rows([[BOS_ID, 14, 8, 8, 8]]), prompt_lookup_num_tokens=2)
