"""Test mode: where a batch may be cut, and how the pieces are put together again."""
