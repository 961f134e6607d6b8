"""Training on real ranks: the loop, and starting ranks on this machine."""
