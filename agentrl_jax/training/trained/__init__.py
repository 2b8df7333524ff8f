"""What is done with a finished or stopped run: loading, evaluating, exporting, merging."""
