"""The baseline for keyphrase tagging: the method of UCPhrase, with the weights of a trained tagger."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModel

from hf_syntax.inference.keyphrases import KeyphraseExtractor, ScoredSpans
from hf_syntax.tokenization.keyphrases import iter_span_windows
from hf_syntax.utils.batching import iter_batch_indices


class BaselineTagger:
    """Runs all encoder layers, copies attention crops one by one, and calls the classifier per sentence.

    Args:
        extractor: Provides the candidate spans and the classifier.
        encoder_name: The Hub id or directory of the complete encoder on which the tagger was trained.
    """

    def __init__(self, extractor: KeyphraseExtractor, encoder_name: str) -> None:
        self.extractor = extractor
        encoder = AutoModel.from_pretrained(encoder_name, attn_implementation="eager")
        self.encoder = encoder.to(extractor.model.device)

    @torch.no_grad()
    def score_sentences(self, sentences: Sequence[Sequence[str]]) -> list[ScoredSpans]:
        """Return the candidate spans of each sentence, and their probabilities of being a keyphrase."""
        config, device = self.extractor.model.config, self.encoder.device
        layer_count = self.extractor.model.encoder.config.num_hidden_layers
        candidates = self.extractor.find_candidates(sentences)
        span_widths = [width for spans in candidates for width in spans.widths.tolist()]
        probabilities = torch.zeros(len(span_widths))
        windows = list(iter_span_windows(candidates, config.window, config.max_pieces))
        for window_indices in iter_batch_indices(windows, device.type):
            sequences = [torch.tensor(windows[index]["input_ids"], device=device) for index in window_indices]
            attention_mask = pad_sequence(list(map(torch.ones_like, sequences)), batch_first=True)
            output = self.encoder(
                pad_sequence(sequences, batch_first=True),
                attention_mask=attention_mask,
                output_attentions=True,
            )
            # (batch_size, layer_count * num_heads, sequence_length, sequence_length)
            batch_attentions = torch.cat(output.attentions[:layer_count], 1)
            for attentions, index in zip(batch_attentions, window_indices, strict=True):
                span_indices, starts = windows[index]["spans"], windows[index]["starts"].tolist()
                crops = attentions.new_zeros(
                    len(span_indices), len(attentions), config.max_pieces, config.max_pieces
                )
                for crop, span_index, start in zip(crops, span_indices, starts, strict=True):
                    width = span_widths[span_index]
                    crop[:, :width, :width] = attentions[:, start : start + width, start : start + width]
                probabilities[span_indices] = self._classify_crops(crops).cpu()
        sentence_probabilities = probabilities.split([len(spans.words) for spans in candidates])
        return list(zip(candidates, map(Tensor.numpy, sentence_probabilities), strict=True))

    def _classify_crops(self, crops: Tensor) -> Tensor:
        classifier = self.extractor.model.classifier
        features = classifier.convolutions(crops).permute(0, 2, 3, 1).flatten(1)
        return classifier.output(features)[:, 0].sigmoid()
