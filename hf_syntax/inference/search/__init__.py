"""Beam search and reranking for language models of trees."""
