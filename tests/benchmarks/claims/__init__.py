"""The papers' published results beside ours. See docs/claims.md."""
