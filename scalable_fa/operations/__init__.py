"""What is done with whole models: planning, selection, scheduled updates and starting a cluster."""
