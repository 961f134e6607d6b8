"""The two drivers that need no network: virtual ranks and the dry run."""
