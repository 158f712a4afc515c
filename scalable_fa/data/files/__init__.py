"""From paths, globs and URLs to one lazy dataset."""
