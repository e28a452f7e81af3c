"""From what users hand over to checked arrays, and from those to batches."""
