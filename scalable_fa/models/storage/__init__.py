"""Models on disk, and what makes one fit the same as another."""
