"""Parameters that differ between specimens, about a common mean."""
