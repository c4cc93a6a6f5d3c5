"""Decision trees that are grown from blocks of rows, with scikit-learn's splits."""
