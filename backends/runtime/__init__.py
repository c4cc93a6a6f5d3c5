"""Process-level concerns: allocator, threads, child processes and cancellation."""
