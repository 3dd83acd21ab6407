"""Run pytest with its models on SLURM jobs: python slurm.py --asr=whisper --asr-data=test.csv

It needs `pip install dask-jobqueue`. Set your queue, account and network interface below, or in
Dask's jobqueue.yaml. For GPUs, add job_extra_directives=["--gres=gpu:1"] and pass
--asr-device=cuda.
"""

import subprocess
import sys

from dask_jobqueue import SLURMCluster

JOB_COUNT = 2

with SLURMCluster(
    cores=1, memory="8GB", walltime="02:00:00", scheduler_options={"dashboard_address": None}
) as cluster:
    cluster.scale(jobs=JOB_COUNT)
    cluster.wait_for_workers(1)
    workers_flag = f"--asr-workers={cluster.scheduler_address}"
    exit_code = subprocess.call([sys.executable, "-m", "pytest", workers_flag, *sys.argv[1:]])
sys.exit(exit_code)
