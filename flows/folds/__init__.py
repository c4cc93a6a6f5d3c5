"""Cross-validation folds over the whole data set, independent of its batch boundaries."""
