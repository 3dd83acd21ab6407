"""A project that has the plugin installed and doesn't use it."""

import sys


def test_only_the_standard_library_is_imported(project):
    project.write_file(
        "test_mine.py",
        "import sys\ndef test_modules(): open('modules', 'w').write(' '.join(sys.modules))",
    )

    def list_packages(*args):
        project.run(*args, fake_voices=False, subprocess=True).assert_outcomes(passed=1)
        names = (project.path / "modules").read_text().split()
        return {name.partition(".")[0] for name in names} - sys.stdlib_module_names

    assert list_packages() - list_packages("-p", "no:asrdiff") == {"pytest_asrdiff"}


def test_outcomes_and_output_are_unchanged(project):
    project.write_file(
        "test_mine.py",
        "import pytest\ndef test_pass(): pass\ndef test_fail(): assert 0\n"
        "def test_skip(): pytest.skip()\ndef test_error(nothing): pass\n",
    )
    runs = [
        project.run("-q", "--tb=no", "-W", "error", *args, fake_voices=False)
        for args in ([], ["-p", "no:asrdiff"])
    ]
    runs[0].assert_outcomes(passed=1, failed=1, skipped=1, errors=1)
    assert runs[0].outlines[:-1] == runs[1].outlines[:-1]
    assert not (project.path / ".cache").exists()
