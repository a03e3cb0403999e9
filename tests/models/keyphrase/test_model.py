import torch
from torch.nn import functional

from hf_syntax.models.keyphrase.model import SpanClassifier


def test_span_classifier_with_narrow_crops_matches_zero_padded_crops():
    torch.manual_seed(0)
    classifier = SpanClassifier(channels=4, max_width=6).eval()
    crops = [torch.rand(3, width, width, 4) for width in range(2, 7)]
    padded_crops = [functional.pad(group, (0, 0, *(0, 6 - group.shape[1]) * 2)) for group in crops]
    torch.testing.assert_close(classifier(crops), classifier([torch.cat(padded_crops)]))
