"""`HistGradientBoosting` on blocks of binned rows, with scikit-learn's bins, splits and kernels."""
