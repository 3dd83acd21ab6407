"""--fail-on-skip and the deselection of `shared` tests, run on a copy of conftest.py."""

import shutil
from pathlib import Path

import pytest

SKIPPED_TESTS = """
import unittest
import pytest

@pytest.fixture
def skipping_fixture(): pytest.skip("in a fixture")
def test_fixture(skipping_fixture): pass

@pytest.mark.skipif(True, reason="by a marker")
def test_marker(): pass

def test_call(): pytest.skip("in the call")

@pytest.mark.xfail
def test_skip_despite_xfail(): pytest.skip("despite xfail")

class TestUnittest(unittest.TestCase):
    def test_method(self): self.skipTest("by unittest")
"""
UNAFFECTED_TESTS = """
import pytest

@pytest.mark.xfail
def test_xfail_marker(): assert False

def test_xfail_call(): pytest.xfail()

@pytest.mark.parametrize("method", ["runpytest_inprocess", "runpytest_subprocess"])
def test_nested_run(pytester, method):
    pytester.makepyfile("import pytest\\ndef test_skip(): pytest.skip()")
    getattr(pytester, method)().assert_outcomes(skipped=1)
"""
SHARED_TESTS = """
import pytest

@pytest.fixture
def manifest_path(shared): return shared / "manifest.csv"

def test_direct(shared): assert shared.is_dir()
def test_indirect(manifest_path): pass
def test_independent(): pass
"""
SKIPPED_MODULE = "import pytest\npytest.importorskip('missing_module')"


@pytest.fixture
def run_suite(project):
    """Run `source` as a test module of a checkout whose public data is in `project.path`."""
    project.write_file("checkout/pytest.ini", "[pytest]\naddopts = -p pytester")
    tests_directory = project.path / "checkout" / "tests"
    tests_directory.mkdir()
    shutil.copy(Path(__file__).with_name("conftest.py"), tests_directory)

    def run_suite(source, *flags):
        (tests_directory / "test_example.py").write_text(source)
        return project.pytester.runpytest(tests_directory, *flags)

    return run_suite


def test_skips_are_allowed_by_default(run_suite):
    result = run_suite(SKIPPED_TESTS)
    result.assert_outcomes(skipped=5)
    assert result.ret == pytest.ExitCode.OK


def test_skipped_tests_fail_with_location_and_reason(run_suite):
    result = run_suite(SKIPPED_TESTS, "--fail-on-skip")
    result.assert_outcomes(failed=3, errors=2)
    result.stdout.fnmatch_lines(["--fail-on-skip: *test_example.py:12: *in the call"])
    assert result.ret == pytest.ExitCode.TESTS_FAILED


@pytest.mark.parametrize("name", ["test_optional.py", "optional/conftest.py"])
def test_skipped_collection_fails(run_suite, project, name):
    project.write_file(f"checkout/tests/{name}", SKIPPED_MODULE)
    result = run_suite("def test_pass(): pass", "--fail-on-skip")
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["--fail-on-skip: *missing_module*"])
    assert result.ret == pytest.ExitCode.INTERRUPTED


def test_xfails_and_nested_runs_are_unaffected(run_suite):
    run_suite(UNAFFECTED_TESTS, "--fail-on-skip").assert_outcomes(passed=2, xfailed=2)


def test_shared_tests_are_deselected_without_data(run_suite):
    result = run_suite(SHARED_TESTS, "--fail-on-skip")
    result.assert_outcomes(passed=1, deselected=2)
    result.stdout.fnmatch_lines(["2 deselected: *shared?data"])
    assert result.ret == pytest.ExitCode.OK


def test_shared_tests_run_with_data(run_suite, project):
    (project.path / "shared" / "data").mkdir(parents=True)
    run_suite(SHARED_TESTS, "--fail-on-skip").assert_outcomes(passed=3, deselected=0)


def test_dynamic_request_for_missing_data_fails(run_suite):
    source = "def test_dynamic(request): request.getfixturevalue('shared')"
    run_suite(source, "--fail-on-skip").assert_outcomes(failed=1)


def test_policy_applies_under_xdist(run_suite, project):
    project.write_file("checkout/tests/test_optional.py", SKIPPED_MODULE)
    result = run_suite(SKIPPED_TESTS + SHARED_TESTS, "--fail-on-skip", "-n2")
    result.assert_outcomes(passed=1, failed=3, errors=3)
    result.stdout.fnmatch_lines(["2 deselected: *shared?data"])
    assert result.ret == pytest.ExitCode.TESTS_FAILED
