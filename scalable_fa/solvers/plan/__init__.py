"""The routes to a fit, their costs, and the choice among them."""
