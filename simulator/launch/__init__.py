"""Training on real ranks: the loop, and starting processes on this machine."""
