"""From a pipeline to a task graph, a schedule and a Prefect flow."""
