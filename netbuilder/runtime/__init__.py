"""What runs a plan: the tape and its executor, the thread team, the kernel cache and the limits."""
