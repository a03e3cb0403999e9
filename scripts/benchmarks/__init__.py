"""The implementation of `scripts/benchmark`."""
