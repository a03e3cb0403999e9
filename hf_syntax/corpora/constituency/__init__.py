"""Constituency treebanks."""
