"""Score, parse and rerank sentences with a language model that generates trees."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np

from ..corpora.constituency.brackets import Action, ActionType, format_tree, parse_tree
from ..corpora.constituency.orders import convert_to_top_down
from ..corpora.conventions import WordConventions
from ..corpora.parser_input import SentenceWords
from ..corpora.spacing import align_words, detokenize_words, is_unspaced_text, join_sentences
from ..errors import InputError
from ..models.language_model import SETForCausalLM
from ..tokenization.tree_actions import DOCUMENT_LABEL, TreeActionTokenizer
from ..tokenization.vocabulary import UNK_TOKEN
from ..utils.model_modes import use_eval_mode
from .measures import ADDITIVE_MEASURES, MeasureSettings
from .search.beam_search import BeamSearch
from .search.beams import SentenceBeams
from .search.derivations import DerivationTrie
from .search.frozen import BackboneReader
from .search.measures import compute_beam_measures, has_surprisal_parts
from .search.prefixes import PrefixDecoder
from .search.settings import BeamSettings
from .span_parser import ChartParser, ScoredTree
from .word_scorers import (
    WordDocument,
    WordScores,
    convert_to_list,
    iter_batches,
    make_probe,
    make_word_end_mask,
)


class ModelInput(list[str]):
    """The words of a sentence, for a `TreeWordScorer`. A plain list stands for one with the defaults.

    Attributes:
        has_spacing: Whether each word includes the space before it. Otherwise a model with natural spacing
            detokenizes the words.
        trees: The top-down actions of given trees over these words, which replace the search.
    """

    has_spacing: bool = False
    trees: Sequence[Sequence[Action]] = ()


class TreeWordScorer:
    """A `WordScorer`, parser and reranker for the `set` and `txl-trees` architectures.

    It sums over a subset of the trees of a sentence, which gives a lower bound on its probability.

    Args:
        model: A model that generates trees.
        tokenizer: The model's tokenizer.
        settings: The settings of the beam search. Defaults to `BeamSettings()`.
        word_boundaries: Whether to apply the word-boundary correction.
        measures: Members of `CAUSAL_MEASURES` and `TREE_MEASURES`. Defaults to surprisal.

    Raises:
        InputError: The model does not generate trees.
    """

    def __init__(
        self,
        model: SETForCausalLM,
        tokenizer: TreeActionTokenizer,
        settings: BeamSettings | None = None,
        *,
        word_boundaries: bool = False,
        measures: MeasureSettings | None = None,
    ) -> None:
        if not model.config.has_trees:
            raise InputError(
                f"{model.name_or_path}: `architecture` is {model.config.architecture!r}, which has no trees"
            )
        self.model = model
        self.tokenizer = tokenizer
        self.settings, self.measures = settings or BeamSettings(), measures or MeasureSettings()
        self.word_end_mask = make_word_end_mask(model, tokenizer) if word_boundaries else None
        self.conventions = WordConventions.from_config_or_tokenizer(tokenizer)
        has_document_root = model.config.trained_on_documents and not model.config.is_left_corner
        self.start_ids = tokenizer.encode_prefix(f"({DOCUMENT_LABEL}" if has_document_root else "")
        # No phrase of a sentence has the document label or the unknown label.
        self.banned_ids = [
            token_id
            for token_id, action in tokenizer.brackets.items()
            if action.text in (DOCUMENT_LABEL, UNK_TOKEN)
        ]

    def get_model_input(self, words: SentenceWords) -> ModelInput:
        """Return the words as the other methods take them. With natural spacing, they include spaces."""
        if not self.tokenizer.has_natural_spacing:
            return ModelInput(words.normalized)
        model_input = ModelInput(align_words(words.normalized, "".join(words.segments)))
        model_input.has_spacing = True
        return model_input

    def score_documents(self, documents: Iterable[WordDocument]) -> Iterator[WordScores]:
        """Yield the scores of each sentence of `documents`, from beam search. See `WordScorer`."""
        for terminals, beams in self._search_terminals(documents):
            # The words of one terminal divide its additive measures by their lengths, and share the others.
            owners = [index for index, words in enumerate(terminals) for _ in words]
            fractions = np.array([len(word) / sum(map(len, words)) for words in terminals for word in words])
            measures = {
                name: convert_to_list(
                    values[owners] * fractions if name in ADDITIVE_MEASURES else values[owners]
                )
                for name, values in compute_beam_measures(
                    beams, self.measures.names, self.model.config
                ).items()
            }
            if "parses" in self.measures.names:
                parses = self._format_parses(terminals, beams)
                measures["parses"] = [parses[index] for index in owners]
            word_log_probs = np.array(beams.compute_word_log_probs())[owners] * fractions
            trees = self._format_trees(terminals, beams, len(beams.token_ids))
            yield WordScores(word_log_probs.tolist(), beams.compute_log_prob(), trees, measures)

    def search(self, documents: Iterable[WordDocument]) -> Iterator[tuple[list[str], SentenceBeams]]:
        """Yield the words of each sentence of `documents`, and the beam after each word.

        With natural spacing, a word that has no token of its own is joined to the word before it.
        """
        for terminals, beams in self._search_terminals(documents):
            yield ["".join(words).strip(" ") for words in terminals], beams

    def _search_terminals(
        self, documents: Iterable[WordDocument]
    ) -> Iterator[tuple[list[list[str]], SentenceBeams]]:
        reader, has_entropy = self._make_reader(), "entropy" in self.measures.names
        for batch in iter_batches(documents, self.model, self.measures, self.settings.word_beam):
            encodings = list(map(self._encode_document, batch))
            sentences, sentence_ids = list(chain.from_iterable(batch)), list(chain.from_iterable(encodings))
            token_ids = [[list(filter(None, word_ids)) for word_ids in document] for document in encodings]
            table = reader.read_documents(token_ids, retains_distributions=has_entropy) if reader else None
            if table:  # The backbone has read the context, and the stack starts anew at each sentence.
                token_ids = [[sentence] for document in token_ids for sentence in document]
            settings, banned_ids, derivations = self.settings, self.banned_ids, None
            if getattr(sentences[0], "trees", ()):
                settings, derivations = self._encode_given_trees(sentences, sentence_ids)
                banned_ids = []
            all_beams: Iterable[SentenceBeams] = BeamSearch(
                *(self.model, settings, token_ids, self.start_ids, banned_ids, self.word_end_mask, table),
                derivations=derivations,
                probe=make_probe(self.model, self.measures),
                splits_surprisal=has_surprisal_parts(self.measures.names),
            )
            if reader and table and has_entropy:
                all_beams = list(all_beams)
                reader.replace_class_weights(table, all_beams)
            for words, word_ids, beams in zip(sentences, sentence_ids, all_beams, strict=True):
                if table and is_unspaced_text("".join(words)):  # No space signals the end of its last word.
                    beams.boundary_scores[-1] = beams.scores[-2]
                yield _group_words(words, word_ids), beams

    def _encode_given_trees(
        self, sentences: Sequence[Any], sentence_ids: Sequence[Sequence[Sequence[int]]]
    ) -> tuple[BeamSettings, DerivationTrie]:
        """Return settings that prune none of the `trees` of `sentences`, and the trie of those trees."""
        derivations = [
            [
                self.tokenizer.encode_actions(actions, word_ids, is_complete=True)[1:]
                for actions in words.trees
            ]
            for words, word_ids in zip(sentences, sentence_ids, strict=True)
        ]
        tree_count = max(map(len, derivations))
        settings = BeamSettings(tree_count, tree_count, 0, max(map(len, chain.from_iterable(derivations))))
        return settings, DerivationTrie(derivations, self.model.config.vocab_size, self.model.device)

    def parse(self, sentences: Iterable[Sequence[str]], count: int = 1) -> Iterator[list[ScoredTree]]:
        """Parse independent sentences with beam search.

        Args:
            sentences: The words of each sentence, or the results of `get_model_input`.
            count: The maximum number of trees for a sentence. The beam holds at most `word_beam` trees.

        Returns:
            An iterator over the trees of each sentence, best first.
        """
        return (list(scores.trees[:count]) for scores in self.score_documents([words] for words in sentences))

    def rerank(
        self, documents: Iterable[WordDocument], proposals: Iterable[Sequence[str]]
    ) -> Iterator[list[ScoredTree]]:
        """Score proposed trees, conditioned on the preceding sentences of the document.

        Args:
            documents: For each document, its sentences, as for `parse`.
            proposals: The proposed trees of each sentence of `documents`, in order.

        Yields:
            The trees of each sentence with their log-probabilities, best first. Of several trees with the
            same token ids, such as two that differ only in unknown labels, only the first is included.
        """
        reader, decoder, proposals = self._make_reader(), PrefixDecoder(self.model), iter(proposals)
        for document in documents:
            encodings, history, pending_ids = self._encode_document(document), None, self.start_ids
            table = reader.read_documents([encodings]) if reader else None
            for index, word_ids in enumerate(encodings):
                # The last token of the context begins each sequence, because it predicts the first action.
                unique_trees = {
                    (
                        pending_ids[-1],
                        *self.tokenizer.encode_actions(parse_tree(tree), word_ids, is_complete=True)[1:],
                    ): tree
                    for tree in reversed(next(proposals))
                }
                with use_eval_mode(self.model):
                    if table:
                        tree_log_probs = table.score_trees(index, list(unique_trees))
                    else:
                        history = decoder.read_prefix(pending_ids[:-1], history)
                        token_scores = decoder.score_sequences(list(unique_trees), history)
                        tree_log_probs = [float(scores.log_probs.sum()) for scores in token_scores]
                ranking = sorted(zip(tree_log_probs, unique_trees, strict=True), reverse=True)
                yield [ScoredTree(unique_trees[token_ids], log_prob) for log_prob, token_ids in ranking]
                if not table:  # The best tree is the context of the next sentence.
                    pending_ids = list(ranking[0][1])

    def _make_reader(self) -> BackboneReader | None:
        return BackboneReader(self.model, self.word_end_mask) if self.model.config.frozen_backbone else None

    def _encode_document(self, document: WordDocument) -> list[list[list[int]]]:
        """Return the token ids of each word of each sentence."""
        if self.tokenizer.has_natural_spacing:
            document = join_sentences(
                [
                    words if getattr(words, "has_spacing", False) else detokenize_words(words)
                    for words in document
                ]
            )
        return list(map(self.tokenizer.encode_segments, document))

    def _format_parses(
        self, terminals: Sequence[Sequence[str]], beams: SentenceBeams
    ) -> list[list[dict[str, Any]]]:
        """Return the best incomplete trees after each terminal, with their probabilities within the beam."""
        return [
            [
                {"tree": tree, "probability": probability}
                for (tree, _), probability in zip(
                    self._format_trees(terminals, beams, row, self.measures.nbest),
                    probabilities,
                    strict=False,
                )
            ]
            for row, probabilities in zip(beams.word_ends, beams.compute_posteriors().tolist(), strict=True)
        ]

    def _format_trees(
        self, terminals: Sequence[Sequence[str]], beams: SentenceBeams, row: int, count: int | None = None
    ) -> list[ScoredTree]:
        """Format the beam in `row` with the input's words. A closed vocabulary would decode classes."""
        scores, nonterminal_ids = beams.trace_back(row)
        first_rows = [first_row for first_row in beams.first_rows if first_row <= row]
        # A space inside a leaf separates the words of its terminal.
        leaves = [
            [Action(ActionType.WORD, " ".join(word.strip(" ") for word in words))] for words in terminals
        ]
        trees, brackets = [], self.tokenizer.brackets
        for rows, score in zip(
            nonterminal_ids[:count, first_rows].tolist(), scores[:count].tolist(), strict=True
        ):
            actions: list[Action] = []
            for token_ids, leaf in zip(rows, [*leaves, []], strict=False):
                actions += [brackets[token_id] for token_id in token_ids if token_id] + leaf
            actions = convert_to_top_down(actions) if self.tokenizer.is_left_corner else actions
            trees.append(ScoredTree(format_tree(actions), score))
        return trees


def build_constituency_parser(
    model: Any, tokenizer: Any, settings: BeamSettings, seed: int | None = None
) -> ChartParser | TreeWordScorer:
    """Wrap a model in the parser class for its type.

    Args:
        model: A span parser, or a language model that generates trees.
        tokenizer: The model's tokenizer.
        settings: The settings of the beam search, for a language model.
        seed: If set, a span parser samples its trees.

    Returns:
        An object with `conventions`, and the methods `get_model_input` and `parse`.

    Raises:
        InputError: The model is a language model, and `seed` is set or it does not generate trees.
    """
    if not isinstance(model, SETForCausalLM):
        return ChartParser(model, tokenizer, seed)
    if seed is not None:
        raise InputError(
            f"{model.name_or_path}: --sample requires a span parser; a language model uses beam search"
        )
    return TreeWordScorer(model, tokenizer, settings)


def _group_words(words: Sequence[str], word_ids: Sequence[Sequence[int]]) -> list[list[str]]:
    """Group `words` into terminals, each of which has one word with tokens."""
    starts = [index for index, token_ids in enumerate(word_ids) if token_ids]
    return [list(words[start:end]) for start, end in pairwise([0, *starts[1:], len(words)])]
