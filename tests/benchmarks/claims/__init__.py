"""The papers' published results beside ours. See docs/explanations/claims.md."""
