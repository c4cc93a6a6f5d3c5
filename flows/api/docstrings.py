"""The numpydoc entries of parameters that several jobs share."""

from foldwise.backends.runtime.signatures import expose_options
from foldwise.flows.runtime.options import Options

#: Decorator for a public job. In its docstring, `$options` expands to the entries of all job
#: options, and `$data` and the other names below expand to their text.
document_job = expose_options(
    Options,
    data="""data : path, DataFrame, Source or other data
    Anything that `foldwise.read` accepts or returns: a path, glob, directory or URL, a pandas
    or Spark DataFrame, an `(X, y)` tuple, or the result of relational steps.""",
    model="""model : estimator
    A fitted estimator or pipeline, from foldwise or from scikit-learn, or the result of a
    search. Its input columns are matched by name.""",
    target="""target : str, int or list, default=None
    Name of the target column, or a list of names. Not needed for `(X, y)` data or for an
    unsupervised estimator. Rows with a missing target are skipped and counted.""",
    scoring="""scoring : str, callable, list or dict, default=None
    A scikit-learn metric name or scorer, or a list or dict of several. By default, the
    estimator's `score` method.""",
    validation="""validation : float, path, DataFrame, Source or other data, default=None
    The rows on which XGBoost, LightGBM or HistGradientBoosting decides when to stop: data with
    the columns of `data`, or a fraction of the training rows, such as 0.1. They pass through
    the fitted earlier steps. A fraction never includes a test row, and keeps `groups` whole.""",
    cv="""cv : int, splitter or iterable, default=None
    Number of folds (5 by default), a splitter such as `KFold` or `HashedKFold`, or an iterable
    of (train, test) index arrays. Folds are defined over the whole data set.""",
    regime="""regime : {"in-fold", "out-of-fold"}, default="in-fold"
    "in-fold" trains every step on each split's training rows, as scikit-learn does.
    "out-of-fold" transforms each fold once, with transformers trained on the other folds.""",
    error_score="""error_score : float or "raise", default=numpy.nan
    Score of a split on which fitting or scoring fails. "raise" propagates the exception.""",
    return_train_score="""return_train_score : bool, default=False
    Whether to also score each split's training rows. Requires the in-fold regime.""",
    output="""output : str or path-like, default=None
    A .parquet, .arrow, .csv, .tsv or .jsonl file to write; on Spark, a directory of such files.
    By default, the result is returned, and twice its size must be within the memory limit.""",
    keep="""keep : sequence of column names, default=()
    Input columns, such as an ID, to copy to the output. Requires `output`, except on Spark.""",
)
