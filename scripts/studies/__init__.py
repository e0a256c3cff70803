"""Long statistical studies, for docs/validation.md."""
