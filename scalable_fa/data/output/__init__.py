"""Writing results, and putting them in place so that they never look complete before they are."""
