"""The deployed model as every back end reads it, and what is the same for all their files."""
