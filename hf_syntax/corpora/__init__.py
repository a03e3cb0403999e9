"""Readers that turn files and Hub datasets into sentences and labels. This package does not use tensors."""
