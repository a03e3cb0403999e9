"""Complete jobs, from input files to a saved model or a table of scores."""
