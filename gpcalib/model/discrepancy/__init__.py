"""The simulator's discrepancy δ: what the user believes about it, and the terms that follow."""
