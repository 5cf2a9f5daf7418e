"""The stored form of a dataset, in both directions. docs/format.md is the specification."""
