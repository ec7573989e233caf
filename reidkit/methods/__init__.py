"""The bases that methods and trained labelers extend."""
