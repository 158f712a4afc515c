"""When each sample was taken, and the design of a climatology and a trend."""
