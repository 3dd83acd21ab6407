import re
import shlex

import pytest

from pytest_asrdiff.config.settings import OPTIONS, load_settings, normalize_option_name

VALID_ASR = "--asr=py:fakes:perfect"


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (["--asr=wisper"], "--asr=wisper: no such ASR. Did you mean 'whisper'? Known: wav2vec"),
        (["--asr=openai/whisper-tiny"], "Did you mean 'hf:openai/whisper-tiny'?"),
        (["--asr="], "the value is empty"),
        (["--asr=whisper,"], "one entry is empty"),
        (["--asr=hf:"], "the target is missing"),
        (["--asr=whisper,whisper"], "selected twice"),
        (["--asr=hf:./nowhere"], "nowhere is not a directory"),
        (["--asr=hf:."], "has no config.json"),
        (["--asr=py:nowhere:f"], "No module named 'nowhere'"),
        (["--asr=py:fakes:nothing"], "has no 'nothing'"),
        (["--asr=py:fakes:STEP"], "this is a float"),
        (["--asr=py:fakes"], "expected py:MODULE:NAME"),
        ([VALID_ASR, "--tts=pipr"], "Did you mean 'piper'?"),
        ([VALID_ASR, "--tts=piper:john"], "'john' is not a Piper voice"),
        ([VALID_ASR, "--asr-corpus=missing.txt"], "missing.txt: no such file"),
        ([VALID_ASR, "--asr-corpus=empty.txt"], "has no sentences"),
        ([VALID_ASR, "--asr-limit=0"], "--asr-limit=0: expected an integer"),
        ([VALID_ASR, "--asr-max-wer=15"], "expected a fraction"),
        ([VALID_ASR, "--asr-max-wer=nan"], "expected a fraction"),
        ([VALID_ASR, "--asr-suite=alway"], "Did you mean 'always'?"),
        ([VALID_ASR, "--asr-normalizer=wisper"], "expected default, whisper"),
        ([VALID_ASR, "--asr-normalizer=py:fakes:nothing"], "has no 'nothing'"),
        ([VALID_ASR, "--asr-language=de"], "the built-in corpus is English"),
        ([VALID_ASR, "--asr-device=gpu"], "expected auto, cpu, cuda"),
        ([VALID_ASR, "--asr-max-rate=5%"], "--asr-max-rate=5%: expected one METRIC=RATE"),
        ([VALID_ASR, "--asr-max-rate=cer=1%,cer=2%"], "--asr-max-rate=cer=1%,cer=2%: expected one"),
        ([VALID_ASR, "--asr-max-rate=cer=5"], "--asr-max-rate=cer=5: expected a fraction"),
    ],
)
def test_invalid_flag_is_a_one_line_error(project, args, expected):
    project.write_file("empty.txt", "\n \n")
    assert expected in project.get_usage_error(*args)


@pytest.mark.parametrize("xdist", [[], ["-n2"]])
def test_offline_download_is_a_one_line_error(project, monkeypatch, xdist):
    monkeypatch.setenv("HF_HOME", str(project.path / "nothing downloaded"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    line = project.get_usage_error("--asr=whisper", *xdist, subprocess=True)
    assert "openai/whisper-base is not downloaded" in line


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ("[tool.asrdiff]\nlimt = 3", "no key 'limt'. Did you mean 'limit'?"),
        ("[tool.asrdiff]\nlimit = true", "limit = True: expected an integer"),
        ("[tool.asrdiff]\nlimit = 1\nasr-limit = 2", "repeats a setting"),
        ("[tool.pytest-asrdiff]\nlimit = 3", "Name it [tool.asrdiff]"),
        ("[tool.asrdiff.asr]\nbeams = 3", "is not a backend's table"),
        ("[tool.asrdiff.asr.x]\nspec = 'whisper'\nbeam = 3", "Did you mean 'beams'?"),
        ("[tool.asrdiff.asr.x]\nspec = 'whisper'\nbeams = 0", "Expected `int` >= 1"),
    ],
)
def test_invalid_config_is_a_one_line_error(project, config, expected):
    project.write_file("pyproject.toml", config)
    assert expected in project.get_usage_error()


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("wav2vec, whisper", [("wav2vec", "wav2vec"), ("whisper", "whisper")]),
        ("hf:./ckpt/step=100", [("hf:./ckpt/step=100", "hf:./ckpt/step=100")]),
        ("v1.2=hf:./a=b", [("v1.2", "hf:./a=b")]),
        ("whisper,x=cmd:run -l a,b", [("whisper", "whisper"), ("x", "cmd:run -l a,b")]),
    ],
)
def test_spec_grammar(tmp_path, argument, expected):
    settings = load_settings(
        {"asr": [argument]}, working_directory=tmp_path, root_directory=tmp_path
    )
    assert [(spec.label, spec.body) for spec in settings.asr] == expected


def test_every_flag_is_a_config_key_and_the_reverse():
    assert [normalize_option_name(option.flag) for option in OPTIONS.values()] == list(OPTIONS)


def test_flags_override_config_and_paths_are_relative_to_their_source(tmp_path):
    (tmp_path / "pyproject.toml").write_text(
        "[tool.asrdiff]\nasr-limit = 5\nseed = 3\ncorpus = 'a.txt'\n"
        "[tool.asrdiff.asr.prod]\nspec = 'hf:model'\nbeams = 2\n"
    )
    subdirectory = tmp_path / "subdirectory"
    settings = load_settings(
        {"seed": "0", "report": "out"}, working_directory=subdirectory, root_directory=subdirectory
    )
    assert (settings.limit, settings.seed) == (5, 0)
    assert (settings.corpus, settings.report) == (tmp_path / "a.txt", subdirectory / "out")
    assert [(s.label, s.path, s.options) for s in settings.asr] == [
        ("prod", tmp_path / "model", {"beams": 2})
    ]
    (spec,) = load_settings(
        {"asr": ["prod=hf:new"]}, working_directory=subdirectory, root_directory=subdirectory
    ).asr
    assert (spec.path, spec.options) == (subdirectory / "new", {"beams": 2})


def test_space_separated_path_that_changes_the_config_is_rejected(project, monkeypatch):
    project.write_file("data/corpus.txt", "one door\ntwo doors\n")
    project.write_file("app/corpus.txt", "one door\ntwo doors\n")
    project.write_file("app/pyproject.toml", "[tool.asrdiff]\nlimit = 1")
    monkeypatch.chdir("app")
    line = project.get_usage_error(VALID_ASR, "--asr-corpus", "../data/corpus.txt")
    assert line.endswith("Write --asr-corpus=../data/corpus.txt")
    project.run(VALID_ASR, "--asr-corpus", "corpus.txt").stdout.fnmatch_lines(["*1 sentence of*"])


def test_config_asrs_are_not_loaded_for_unrelated_tests(project):
    project.write_file("pyproject.toml", "[tool.asrdiff]\nasr = ['hf:./not-built-yet']")
    project.write_file("test_mine.py", "def test_plain(): pass")
    project.run("-m", "not asr").assert_outcomes(passed=1)
    assert "not-built-yet is not a directory" in project.get_usage_error()


def test_custom_normalizer(project):
    project.write_file("rules.py", "def same(text): return text.replace('kitten', 'kitchen')")
    project.write_file("corpus.txt", "the kitchen")
    run = ["--asr=py:fakes:kitten", "--asr-corpus=corpus.txt", "--asr-max-wer=0"]
    project.run(*run).assert_outcomes(failed=1)
    project.run(*run, "--asr-normalizer=py:rules:same").assert_outcomes(passed=1)


@pytest.fixture
def two_manifests(project):
    project.write_file("bad.csv", "text,hyp\nopen the door,open the drawer\n")
    project.write_file("good.csv", "text,hyp\nopen the door,open the door\n")


@pytest.mark.parametrize(
    "name", ["data", "data-split", "baseline", "keywords", "phrases", "corpus", "bias-metric"]
)
def test_repeated_input_flag_is_rejected(project, name):
    message = project.get_usage_error(VALID_ASR, f"--asr-{name}=first", f"--asr-{name}", "second")
    assert f"--asr-{name}=first --asr-{name}=second" in message


@pytest.mark.usefixtures("two_manifests")
@pytest.mark.parametrize("source", ["addopts", "environment"])
def test_command_line_overrides_addopts(project, monkeypatch, source):
    def set_addopts(flags):
        if source == "addopts":
            project.write_file("pytest.ini", f"[pytest]\naddopts = {flags}\n")
        else:
            monkeypatch.setenv("PYTEST_ADDOPTS", flags)

    set_addopts("--asr-data=good.csv")
    result, report = project.run_with_report(
        "--asr=column:hyp", "--asr-data=bad.csv", "--asr-max-wer=0.1"
    )
    assert (result.ret, report["scores"][0]["errors"]) == (1, 1)
    (command, *_) = re.findall(r"\bpytest (--asr-suite=only .*)", result.stdout.str())
    project.run(*shlex.split(command), fake_voices=False).assert_outcomes(failed=1)
    set_addopts("--asr-data=bad.csv --asr-data=good.csv")
    assert "bad.csv" in project.get_usage_error("--asr=column:hyp")


@pytest.mark.usefixtures("two_manifests")
def test_repetition_that_drops_no_input_is_accepted(project):
    flags = ["--asr-data=bad.csv", "--asr-data=bad.csv", "--asr-max-wer=0.9", "--asr-max-wer=0.1"]
    project.run("--asr=column:hyp", *flags).assert_outcomes(failed=1)


def test_max_rate_flag_keeps_the_limits_of_other_metrics(tmp_path):
    (tmp_path / "pyproject.toml").write_text("[tool.asrdiff.max-rate]\nnumbers = 0.05\ncer = 0.1")
    flags = {"--asr-max-rate": ["cer=50%"]}
    settings = load_settings(flags, working_directory=tmp_path, root_directory=tmp_path)
    assert settings.max_rate == {"numbers": 0.05, "cer": 0.5}
