"""Readers for evaluation datasets."""
