"""Train and evaluate a grid of settings, and report the results."""
