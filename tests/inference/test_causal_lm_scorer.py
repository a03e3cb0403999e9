import math

import pytest
import torch
from tokenizers import Tokenizer, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GPT2Tokenizer,
    LlamaTokenizer,
    PreTrainedTokenizerFast,
)

from hf_syntax import InputError, Scorer
from hf_syntax.models.registry import list_model_types
from tests.support.causal_lm import BYTE_TOKENIZER, TEXTS, make_tiny_causal_lm
from tests.support.scoring import SENTENCES, compute_next_token_probabilities, compute_total_bits
from tests.support.tiny import TOKENIZER


def compute_reference_surprisals(model, tokenizer, words, *, word_boundaries):
    """Implement the equations of Pimentel and Meister (2024), with one forward pass for each probability."""
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    is_word_initial = torch.tensor([token[0] in "ĠĊĉčċČ▁" for token in tokens])
    is_eos = torch.arange(len(tokens)) == tokenizer.eos_token_id
    input_ids, surprisals = [tokenizer.bos_token_id], []
    for word_count in range(1, len(words) + 1):
        text = " ".join(words[:word_count])
        text_ids = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
        word_ids, probability = text_ids[len(input_ids) - 1 :], 1
        if word_boundaries:
            is_same_type = is_word_initial == is_word_initial[word_ids[0]]
            probability /= compute_next_token_probabilities(model, input_ids)[is_same_type | is_eos].sum()
        for token_id in word_ids:
            probability *= compute_next_token_probabilities(model, input_ids)[token_id]
            input_ids.append(token_id)
        if word_boundaries:
            probability *= compute_next_token_probabilities(model, input_ids)[is_word_initial | is_eos].sum()
        surprisals.append(-math.log2(probability))
    return surprisals


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        *((model_type, {}) for model_type in (*list_model_types("accepts_tree_mask"), "bloom")),
        ("mistral", {"sliding_window": 3}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 0}),
    ],
)
def test_causal_lm_uncorrected_surprisals_match_reference(model_type, options):
    model, texts = make_tiny_causal_lm(model_type, **options), SENTENCES[:4]
    outputs = Scorer(model, BYTE_TOKENIZER, word_boundaries=False).surprisal(texts)
    for text, output in zip(texts, outputs, strict=True):
        expected = compute_reference_surprisals(model, BYTE_TOKENIZER, text.split(), word_boundaries=False)
        assert output.words == text.split()
        assert [*output.surprisals, output.total] == pytest.approx([*expected, sum(expected)], rel=1e-4)


@pytest.mark.parametrize("adds_prefix_space", [False, True])
def test_causal_lm_word_boundary_correction_matches_reference(adds_prefix_space):
    tokenizer = BYTE_TOKENIZER
    if adds_prefix_space:
        words = " ".join(TEXTS + SENTENCES).split()
        tokenizer = LlamaTokenizer().train_new_from_iterator(words, 200, show_progress=False)
    model = make_tiny_causal_lm("llama", tokenizer)
    for text, output in zip(SENTENCES, Scorer(model, tokenizer).surprisal(SENTENCES), strict=True):
        expected = compute_reference_surprisals(model, tokenizer, text.split(), word_boundaries=True)
        assert output.surprisals == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("window_size", [8, 9])
def test_causal_lm_long_text_uses_windows_independent_of_later_words(window_size):
    model, words = make_tiny_causal_lm(max_position_embeddings=window_size), TEXTS[0].split() * 2
    prefixes = [" ".join(words[:end]) for end in range(len(words), 0, -1)]
    output, *prefix_outputs = Scorer(model, BYTE_TOKENIZER).surprisal(prefixes)
    for prefix_output in prefix_outputs:
        expected = output.surprisals[: len(prefix_output.words)]
        assert prefix_output.surprisals == pytest.approx(expected, abs=1e-4)

    input_ids, stride = BYTE_TOKENIZER.encode(" ".join(words)), (window_size - 1) // 2
    expected_total = 0
    for position, token_id in enumerate(input_ids):
        start = next(
            start for start in range(0, len(input_ids), stride) if position - start < window_size - 1
        )
        context_ids = [BYTE_TOKENIZER.bos_token_id, *input_ids[start:position]]
        expected_total -= math.log2(compute_next_token_probabilities(model, context_ids)[token_id])
    assert output.total == pytest.approx(expected_total, abs=1e-3)


def test_causal_lm_document_context_matches_concatenated_text(tiny_gpt2_directory):
    scorer = Scorer.from_pretrained(str(tiny_gpt2_directory))
    actual = [value for output in scorer.surprisal(SENTENCES, "document") for value in output.surprisals]
    assert actual == pytest.approx(scorer.surprisal(" ".join(SENTENCES))[0].surprisals, abs=1e-4)


@pytest.mark.parametrize(
    "text", ["他 昨天 看 了 电影。", "他昨天看了电影。"], ids=["segmented", "unsegmented"]
)
def test_causal_lm_unspaced_script_is_scored_without_spaces(text):
    model = make_tiny_causal_lm()
    (output,) = Scorer(model, BYTE_TOKENIZER).surprisal(text)
    input_ids = [BYTE_TOKENIZER.bos_token_id, *BYTE_TOKENIZER.encode("他昨天看了电影。")]
    assert len(output.words) > 3
    assert [*output.words[:2], output.words[-1]] == ["他", "昨天", "电影。"]
    assert [output.total, sum(output.surprisals)] == pytest.approx([compute_total_bits(model, input_ids)] * 2)
    assert output.surprisals[0] == pytest.approx(compute_total_bits(model, input_ids[:4]))


def test_causal_lm_token_spanning_two_words_is_divided_by_character_count():
    tokenizer = GPT2Tokenizer().train_new_from_iterator(["他看了"] * 9, 300, show_progress=False)
    assert len(tokenizer.encode("他看了")) == 1
    (output,) = Scorer(make_tiny_causal_lm(tokenizer=tokenizer), tokenizer).surprisal("他 看了")
    assert output.surprisals == pytest.approx([output.total / 3, 2 * output.total / 3])


def test_causal_lm_multimodal_gemma3_matches_reference():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text_config = sizes | {"vocab_size": 403, "num_key_value_heads": 2, "head_dim": 8}
    image_ids = {"boi_token_index": 400, "eoi_token_index": 401, "image_token_index": 402}
    vision_config = sizes | {"image_size": 8, "patch_size": 4}
    config = AutoConfig.for_model(
        "gemma3", text_config=text_config, vision_config=vision_config, mm_tokens_per_image=4, **image_ids
    )
    model = AutoModelForCausalLM.from_config(config).eval()
    expected = compute_total_bits(model, [BYTE_TOKENIZER.bos_token_id, *BYTE_TOKENIZER.encode("Go on")])
    assert Scorer(model, BYTE_TOKENIZER).surprisal("Go on")[0].total == pytest.approx(expected)


def test_start_token_prepended_by_tokenizer_overrides_bos():
    """XGLM has a BOS token, but its texts begin with EOS."""
    backend = Tokenizer.from_str(BYTE_TOKENIZER.backend_tokenizer.to_str())
    backend.post_processor = processors.TemplateProcessing(
        "<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="<|endoftext|>")
    model = make_tiny_causal_lm("xglm", tokenizer, ffn_dim=16)
    expected = compute_total_bits(model, tokenizer.encode("Go on"))
    assert Scorer(model, tokenizer).surprisal("Go on")[0].total == pytest.approx(expected)


def test_start_token_outside_embeddings_falls_back_to_eos_or_raises(tiny_gpt2_directory):
    model, tokenizer = make_tiny_causal_lm(), AutoTokenizer.from_pretrained(tiny_gpt2_directory)
    tokenizer.add_special_tokens({"bos_token": "<new>"})
    assert Scorer(model, tokenizer).surprisal("Go on") == Scorer(model, BYTE_TOKENIZER).surprisal("Go on")
    tokenizer.add_special_tokens({"eos_token": "<new>"})
    with pytest.raises(InputError, match="no start token"):
        Scorer(model, tokenizer)


def test_start_token_of_wordpiece_tokenizer_is_cls():
    model, text = make_tiny_causal_lm(tokenizer=TOKENIZER), "The harbourmaster left , now"
    (output,) = Scorer(model, TOKENIZER).surprisal(text)
    assert output.total == pytest.approx(compute_total_bits(model, TOKENIZER.encode(text)[:-1]))
    assert min(output.surprisals) > 0


def test_causal_lm_unknown_token_raises():
    with pytest.raises(InputError, match="cannot represent 'Größe'"):
        Scorer(make_tiny_causal_lm(tokenizer=TOKENIZER), TOKENIZER).surprisal("The Größe")
