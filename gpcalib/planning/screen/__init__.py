"""Cheap stand-ins for the forecast (Fig. 4), from the linearised likelihood."""
