import json
import subprocess
from pathlib import Path


def run_job(job, argument):
    """Returns the result of one of the jobs in run.js."""
    command = ["node", Path(__file__).with_name("run.js"), job]
    return json.loads(subprocess.check_output(command, input=json.dumps(argument), text=True))
