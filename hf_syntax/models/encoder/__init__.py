"""Dependency parsing heads on a masked language model, and padding-free execution of encoders."""
