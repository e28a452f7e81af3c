"""What runs a plan: the tape and its executor, the thread team and the kernel cache."""
