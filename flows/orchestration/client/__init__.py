"""Flow runs, task runs, events and artifacts on the client side of Prefect."""
