"""Training without catastrophic forgetting, for any model. Nothing in this package depends on syntax."""
