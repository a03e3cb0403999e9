"""Compute word log-probabilities with the `txl-words` baseline."""

from collections.abc import Iterable, Iterator
from itertools import accumulate, chain

import numpy as np

from ..models.language_model import SETForCausalLM
from ..tokenization.tree_actions import TreeActionTokenizer
from ..utils.model_modes import use_eval_mode
from .measures import MeasureSettings
from .search.prefixes import PrefixDecoder
from .word_scorers import (
    WordDocument,
    WordScores,
    convert_to_list,
    iter_batches,
    make_probe,
    make_word_end_mask,
)


class SequenceWordScorer:
    """A `WordScorer` for the `txl-words` architecture, whose probabilities are exact.

    Args:
        model: A model that does not generate trees.
        tokenizer: The model's tokenizer.
        word_boundaries: Whether to apply the word-boundary correction.
        measures: Members of `CAUSAL_MEASURES`. Defaults to surprisal.
    """

    def __init__(
        self,
        model: SETForCausalLM,
        tokenizer: TreeActionTokenizer,
        *,
        word_boundaries: bool = False,
        measures: MeasureSettings | None = None,
    ) -> None:
        self.model, self.measures = model, measures or MeasureSettings()
        self.tokenizer = tokenizer
        self.word_end_mask = make_word_end_mask(model, tokenizer) if word_boundaries else None

    def score_documents(self, documents: Iterable[WordDocument]) -> Iterator[WordScores]:
        """Yield the scores of each sentence of `documents`. See `WordScorer`."""
        decoder = PrefixDecoder(self.model, probe=make_probe(self.model, self.measures))
        for batch in iter_batches(documents, self.model, self.measures):
            sequences = list(map(self._encode_document, batch))
            with use_eval_mode(self.model):
                batch_scores = decoder.score_sequences(sequences, token_set=self.word_end_mask)
            for document, (token_log_probs, boundary_log_probs, state_measures) in zip(
                batch, batch_scores, strict=True
            ):
                start = 0
                for words in document:
                    # `</s>` is treated as a final word of one token.
                    token_counts = [*(len(self.tokenizer.pieces(word)) for word in words), 1]
                    *word_starts, end = accumulate(token_counts, initial=start)
                    raw_log_probs = np.add.reduceat(token_log_probs[:end], word_starts)
                    word_log_probs = raw_log_probs[:-1] + np.diff(boundary_log_probs[word_starts])
                    measures = {
                        name: convert_to_list(
                            values[word_starts[1:], slice(None) if name == "hidden_state" else 0]
                        )
                        for name, values in state_measures.items()
                    }
                    yield WordScores(word_log_probs.tolist(), float(raw_log_probs.sum()), (), measures)
                    start = end

    def _encode_document(self, document: WordDocument) -> list[int]:
        """Concatenate the sentences after one `<s>`. Each ends with `</s>`."""
        sentence_ids = (self.tokenizer.encode_words(words)[1:] for words in document)
        return [self.tokenizer.bos_token_id, *chain.from_iterable(sentence_ids)]
