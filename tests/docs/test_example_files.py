"""Every file in examples/ runs: here if it holds tests, or else in the module named for it."""

import re
import shlex

import pytest
from manual import ROOT

EXAMPLES = sorted(path for path in (ROOT / "examples").iterdir() if path.name != "__pycache__")
RUN_BY = {
    "github-workflow.yml": "models/test_examples.py",
    "pocketsphinx_asr.py": "backends/test_pocketsphinx_example.py",
    "slurm.py": "runtime/test_workers_cluster.py",
    "wer_history.py": "report/test_report_files.py",
}


@pytest.mark.parametrize(
    "name", [path.name for path in EXAMPLES if not path.name.startswith("test_")]
)
def test_another_module_runs_it(name):
    assert name in RUN_BY, "write a test that runs it, and name its module in RUN_BY"
    assert name in (ROOT / "tests" / RUN_BY[name]).read_text(encoding="utf-8")


@pytest.mark.models
@pytest.mark.parametrize("name", [path.name for path in EXAMPLES if path.name.startswith("test_")])
def test_it_passes_by_its_own_command(name, reader):
    source = (ROOT / "examples" / name).read_text(encoding="utf-8")
    reader.write(f"examples/{name}", source)
    run = reader.pytest(*shlex.split(re.search('Run with: pytest ([^"\n]*)', source)[1]))
    assert run.exit_code == 0, run.output
    assert run.outcomes["passed"] >= source.count("\ndef test_")
