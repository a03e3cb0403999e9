"""Dependency treebanks and their label sets."""
