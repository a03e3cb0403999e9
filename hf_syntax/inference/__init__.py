"""Scorers, parsers and pipelines that run trained models."""
