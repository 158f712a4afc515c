"""What is held between sweeps, in memory or in scratch: a compact copy, and regrouped chunks."""
