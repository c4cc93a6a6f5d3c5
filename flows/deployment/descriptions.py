"""Descriptions of the parameters that the command line and deployments share.

`foldwise --help` imports this module, so it must not import a numerical library.
"""

from dataclasses import fields

from foldwise.flows.runtime.options import Options

DESCRIPTIONS = {option.name: option.metadata["help"] for option in fields(Options)} | {
    "data": "Files, globs, directories or fsspec URLs: CSV, TSV, Parquet, Arrow or JSON Lines.",
    "reading": "How to read the data. Options that are not set are inferred from the data.",
    "target": "Name of the column to predict.",
    "pipeline": "my.py:name or package.module:name. By default, it is built from the columns.",
    "task": "Task of the default pipeline. By default, it is inferred from the target.",
    "model_type": "Model of the default pipeline (linear by default).",
    "early_stopping": "Held-out data on which boosting decides when to stop, or a fraction of "
    "the training rows such as 0.1.",
    "scoring": "Metric names. The first one ranks the candidates of a search.",
    "pos_label": "The positive class, for a metric such as f1 on two classes.",
    "fit_regime": "Train one step after another (the default), or all steps batch by batch.",
    "cv": "Number of folds (5 by default), or my.py:splitter.",
    "shuffle": "Assign rows to folds by a hash.",
    "cv_regime": "Train the transformers for each split (the default), or once per fold.",
    "grid": 'Parameter values as JSON, such as {"model__alpha": [1, 10]}, or my.py:grid.',
    "n_iter": "Number of candidates to sample at random from the grid.",
    "halving": "Eliminate candidates on samples of the rows, by successive halving.",
    "validation": "Held-out data on which each model version is scored.",
    "models": "Directory in which each run publishes a model version.",
    "model": "A model file, or DIRECTORY/latest for the most recently published version.",
    "output": "A .parquet, .arrow, .csv, .tsv or .jsonl file.",
    "method": "Model method to call (predict by default).",
    "keep": "Columns to copy to the output, such as an ID.",
}
