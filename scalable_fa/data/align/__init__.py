"""Finding, matching and selecting by label."""
