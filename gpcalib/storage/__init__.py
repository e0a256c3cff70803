"""Saving and loading, in a versioned format that holds numbers and text but no code."""
