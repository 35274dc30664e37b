"""Where a trial runs. These modules serve `RetiariiExperiment`, and none of their names is public.

The search loop gives an engine a `Job` and hears what becomes of it as events (`base.py`). With the local engine:

1. `LocalEngine.submit` hands the job to its pool, which queues it for a `WorkerThread`.
2. That thread calls `workers.attempt.run_job`, which sends the job to the thread's worker, a fork of the template.
3. There `workers.worker.train` calls `execution.run_trial`, which calls the user's evaluator.
4. Intermediate results, and last the `Outcome`, come back over the worker's socket. `run_job` emits the former, and the
   pool emits the latter as `Finished`.

The inline engine calls `run_trial` itself. The Ray engine does steps 2 to 4 from inside an actor (`ray/host.py`).
"""

__all__: list[str] = []
