"""The benchmarks, one in each module, and their confidence intervals."""
