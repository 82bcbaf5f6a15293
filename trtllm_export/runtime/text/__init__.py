"""Users' text, and its way to tokens and back. Needs no torch."""
