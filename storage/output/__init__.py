"""Writing tables to files and directories."""
