# python examples/churn.py            adds a day of data
# foldwise serve examples/job.yaml    trains on all days, every minute
job: fit
name: churn
interval: 1m  # or, for every night, cron: "0 3 * * *"

# Paths start from this file's folder.
data: data/days
target: left
pipeline: churn.py:pipeline
validation: data/held-out.csv
scoring: [accuracy, f1]
models: models
memory: 1GB
reading:
  dtypes: {spend: float64}
