"""The built-in operators, grouped by the scikit-learn subpackage or library of their estimators.

The registry imports only the groups that a pipeline uses. Operators for foldwise's estimators are
in `builtin`.
"""

OPTIONAL_LIBRARIES = ("lightgbm", "xgboost")
