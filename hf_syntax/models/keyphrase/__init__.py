"""UCPhrase (Gu et al. 2021): a tagger that classifies a span by the attention among its tokens."""
