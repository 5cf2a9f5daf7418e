"""Looking at a dataset: `info`, `verify`, `cat` and `report`."""
