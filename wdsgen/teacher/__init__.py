"""Adding a teacher's output to the samples of a dataset."""
