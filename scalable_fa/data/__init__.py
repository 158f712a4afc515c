"""Any input as a matrix of blocks plus a layout that puts labels back; summaries; safe writes."""
