"""Errors that the user can correct. Each message names the cause and a remedy."""


class FoldwiseError(ValueError):
    """The job cannot run with the arguments that it received."""


class DataError(FoldwiseError):
    """The data is missing, corrupt or ambiguous."""


class OperandTypeError(FoldwiseError):
    """An operand of a relational expression has a type that the operation does not accept."""


class BudgetError(FoldwiseError):
    """The job does not fit in the `memory` budget."""


class MemoryLimitError(BudgetError):
    """A task was stopped because the measured memory reached the budget."""


class MemoryContentionError(BudgetError):
    """Concurrent tasks reached the budget together. The job restarts with one worker."""


class StoreError(FoldwiseError):
    """The store cannot be read or written."""


class ClusterError(FoldwiseError):
    """A Spark job failed for a reason that the pipeline did not cause."""
