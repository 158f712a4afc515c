"""Loops of passes. They get blocks and statistics, never labels."""
