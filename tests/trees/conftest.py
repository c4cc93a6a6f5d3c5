from support.trees import small_stages  # noqa: F401
