from support.spark import spark  # noqa: F401
