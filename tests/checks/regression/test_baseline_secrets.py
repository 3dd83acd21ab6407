import sys

KEY = "hunter2hunter2-x9"


def test_a_key_in_a_command_stays_out_of_the_baseline(project):
    project.write_file("asr.py", "print('hello')")
    project.write_file("corpus.txt", "hello")
    project.write_file(
        "pyproject.toml",
        f'[tool.asrdiff.asr.p]\nspec = "cmd:{sys.executable} asr.py --api-key {KEY}"\nversion = 1',
    )
    run = ["--asr-corpus=corpus.txt", "--asr-baseline=asr.json"]
    project.run(*run, "--asr-update").assert_outcomes(passed=1)
    stored = (project.path / "asr.json").read_text()
    assert "--api-key [hidden]" in stored
    assert KEY not in stored
    project.run(*run).assert_outcomes(passed=1)
