"""Utilities that know nothing of syntax or of a particular model."""
