# In this folder, with PREFECT_API_URL set:
#   python churn.py
#   prefect work-pool create foldwise --type process
#   prefect deploy --all
#   PREFECT_WORKER_WEBSERVER_HOST=127.0.0.1 prefect worker start --pool foldwise
name: churn

# Runs start in this folder. For workers on other machines, clone a repository here instead.
build:
  - prefect.deployments.steps.run_shell_script:
      id: here
      script: pwd
pull:
  - prefect.deployments.steps.set_working_directory:
      directory: "{{ here.stdout }}"

definitions:
  pool: &pool
    name: foldwise
    job_variables:
      env: {DO_NOT_TRACK: "1"}
  one_at_a_time: &one_at_a_time
    limit: 1
    collision_strategy: CANCEL_NEW

deployments:
  - name: churn
    entrypoint: foldwise.flows.orchestration.deployed.fit
    work_pool: *pool
    concurrency_limit: *one_at_a_time
    schedules:
      - cron: "0 3 * * *"
    parameters:
      data: [data/days]
      target: left
      pipeline: churn.py:pipeline
      validation: [data/held-out.csv]
      models: models
      memory: 1GB

  - name: churn
    entrypoint: foldwise.flows.orchestration.deployed.predict
    work_pool: *pool
    concurrency_limit: *one_at_a_time
    schedules:
      - cron: "0 6 * * *"
    parameters:
      model: models/latest
      data: [data/held-out.csv]
      output: data/predictions.parquet
