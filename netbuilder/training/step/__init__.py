"""What one step computes, and how it is bound to a batch."""
