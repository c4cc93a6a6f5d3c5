"""Reports, charts, task graph images and progress bars."""
