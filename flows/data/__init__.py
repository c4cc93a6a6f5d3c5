"""The batches of a data set, the roles of its columns, and the shuffle."""
