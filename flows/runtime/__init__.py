"""Job options, the scheduler, the memory budget and the batch cache."""
