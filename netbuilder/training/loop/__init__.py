"""How steps follow each other in `fit`."""
