"""The settings of a run: each option's type, parser, default and help.

pytest imports this module at every start, so it is kept cheap to import.
"""

from collections.abc import Mapping
from copy import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pytest_asrdiff.config.parsers import (
    Margin,
    Parser,
    make_choice_parser,
    make_int_parser,
    make_regex_parser,
    parse_bin_edges,
    parse_bool,
    parse_columns,
    parse_names,
    parse_path,
    parse_path_or_list,
    parse_path_or_off,
    parse_rate,
    parse_rate_limits,
    parse_seconds,
    parse_size,
    parse_string,
    parse_strings,
    parse_update_mode,
    parse_workers,
)
from pytest_asrdiff.errors import SettingError, suggest_name

if TYPE_CHECKING:
    from pytest_asrdiff.config.spec import Role, Spec

_ROLES: tuple[Role, ...] = ("asr", "tts")


class Option[T]:
    """A flag, and the key of `[tool.asrdiff]` that has the same name."""

    def __init__(
        self,
        parse: Parser,
        default: T,
        metavar: str,
        help: str,
        *,
        repeat: Literal["override", "append", "error"] = "override",
        const: str | None = None,
    ) -> None:
        """`repeat` is `error` where keeping the last value would leave an input untested.

        `const` is the value of the flag without an argument.
        """
        self.parse, self.default, self.metavar, self.help = parse, default, metavar, help
        self.repeat, self.const = repeat, const

    def __set_name__(self, owner: type, name: str) -> None:
        prefix = "--" if name in ("asr", "tts") or name.startswith("speechglue") else "--asr-"
        self.flag = prefix + name.replace("_", "-")

    def __get__(self, settings: object, owner: type | None = None) -> T:
        return self.default


class Settings:
    """The value of every option. Treat it as immutable, and change it with `copy.replace`."""

    working_directory: Path
    config_file: Path | None = None
    """The pyproject.toml that has a `[tool.asrdiff]` table."""
    from_flags: frozenset[str] = frozenset()
    """The names of the options that the command line set."""
    explicit: frozenset[str] = frozenset()
    """The names of the options that the command line or the config set."""
    tables: Mapping[tuple[Role, str], Mapping[str, Any]] = {}
    """Each `[tool.asrdiff.asr.LABEL]` and `[tool.asrdiff.tts.LABEL]`."""

    asr: Option[tuple[Spec, ...]] = Option(
        parse_strings,
        (),
        "SPECS",
        "ASRs to test, comma-separated or repeated: wav2vec, whisper, whisper-tiny, "
        "whisper-small, hf:ID_OR_DIR, faster-whisper:ID_OR_DIR, openai:URL, cmd:PROGRAM "
        "ARGS, py:MODULE:NAME, recorded:FILE, column:NAME. LABEL=SPEC names one.",
        repeat="append",
    )
    tts: Option[tuple[Spec, ...]] = Option(
        parse_strings,
        (),
        "SPECS",
        "Voices that synthesize the corpus: piper[:VOICE] (default), gtts[:LANG], espeak[:VOICE], "
        "cmd:PROGRAM ARGS, py:MODULE:NAME.",
        repeat="append",
    )
    second_voice: Option[str | None] = Option(
        parse_string,
        None,
        "SPEC|off",
        "The voice that confirms findings. Default: another of --tts, or another Piper voice.",
    )
    corpus: Option[Path | None] = Option(
        parse_path,
        None,
        "FILE",
        "Sentences to synthesize, one per line. Default: 60 built-in ones.",
        repeat="error",
    )
    data: Option[str | None] = Option(
        parse_string,
        None,
        "SOURCE",
        "Recordings with references: a manifest, a directory or a Hugging Face data set. The "
        "built-in tests then use them instead of synthetic speech.",
        repeat="error",
    )
    data_config: Option[str | None] = Option(
        parse_string, None, "NAME", "The config of a Hugging Face data set.", repeat="error"
    )
    data_split: Option[str | None] = Option(
        parse_string, None, "NAME", "The split of a Hugging Face data set.", repeat="error"
    )
    data_revision: Option[str | None] = Option(
        parse_string, None, "REV", "The revision of a data set on the hub.", repeat="error"
    )
    data_streaming: Option[bool] = Option(
        parse_bool, False, "true|false", "Stream a data set from the hub. Default: false."
    )
    columns: Option[Mapping[str, str]] = Option(
        parse_columns,
        {},
        "ROLE=NAME",
        "The data's column for each role that is not detected: audio, text, id, speaker, "
        "language, channel, offset, duration, end.",
        repeat="append",
    )
    blank: Option[Literal["no-speech", "unlabelled"] | None] = Option(
        make_choice_parser("no-speech", "unlabelled"),
        None,
        "MEANING",
        "What a blank reference means: no-speech, or unlabelled (excluded).",
    )
    keywords: Option[Path | tuple[str, ...]] = Option(
        parse_path_or_list,
        (),
        "FILE",
        "Terms, one per line, whose recall and false insertions are counted.",
        repeat="error",
    )
    min_recall: Option[float | None] = Option(
        parse_rate, None, "RATE", "test_keywords fails when a keyword's recall is under this."
    )
    max_insertions: Option[int | None] = Option(
        make_int_parser(0),
        None,
        "N",
        "test_keywords fails when a keyword is falsely inserted more often.",
    )
    phrases: Option[Path | None] = Option(
        parse_path, None, "FILE", "Phrases that must be recognised, one test each.", repeat="error"
    )
    baseline: Option[Path | None] = Option(
        parse_path,
        None,
        "FILE",
        "Gate each ASR against the transcripts recorded in FILE.",
        repeat="error",
    )
    update: Option[Literal["all", "new", "force"] | None] = Option(
        parse_update_mode,
        None,
        "new|force",
        "Record the baseline instead of gating. With =new, record only missing utterances. "
        "With =force, record a model that is worse than the best so far by more than the margin.",
        const="all",
    )
    group: Option[tuple[str, ...]] = Option(
        parse_names,
        (),
        "COLUMN",
        "Test for bias among this column's groups or, with a baseline, gate each of them "
        "separately. Repeatable; a+b intersects two columns.",
        repeat="append",
    )
    bins: Option[Mapping[str, tuple[float, ...]]] = Option(
        parse_bin_edges,
        {},
        "COLUMN=EDGES",
        "Bin a numeric column into groups, as in age=18,30,60. Repeatable.",
        repeat="append",
    )
    max_gap: Option[float | None] = Option(
        parse_rate, None, "RATE", "test_bias accepts gaps between groups up to this size."
    )
    bias_metric: Option[str] = Option(
        parse_string,
        "wer",
        "NAME",
        "The metric of test_bias: wer (default), cer or py:MODULE:NAME.",
        repeat="error",
    )
    bias_test: Option[str] = Option(
        parse_string,
        "jackknife",
        "NAME",
        "The statistical test of test_bias: jackknife (default), kruskal, mannwhitney or "
        "py:MODULE:NAME.",
        repeat="error",
    )
    bias_unit: Option[str] = Option(
        make_choice_parser("speaker", "utterance"),
        "speaker",
        "UNIT",
        "The independent sampling unit: speaker (default) or utterance.",
    )
    margin: Option[Margin] = Option(
        Margin.parse,
        Margin(absolute=0.005, relative=0.10),
        "MARGIN",
        "The regression that the gate allows: 1pp is one percentage point, and 10%% a tenth of the "
        "baseline's. Default: 10%%, and at least 0.5pp.",
    )
    metric: Option[tuple[str, ...]] = Option(
        parse_names,
        (),
        "NAMES",
        "The metrics that the gate limits to the margin: wer (default), cer, any guard's "
        "name, or py:MODULE:NAME. Repeatable.",
        repeat="append",
    )
    ignore_metric: Option[tuple[str, ...]] = Option(
        parse_names,
        (),
        "NAMES",
        "Guards that the gate ignores: numbers, negations, keywords, hallucinations, "
        "text-on-no-speech, catastrophic-failures. Repeatable.",
        repeat="append",
    )
    inconclusive: Option[Literal["fail", "warn"]] = Option(
        make_choice_parser("fail", "warn"),
        "fail",
        "fail|warn",
        "What a gate does with an inconclusive result. warn still fails a measured change "
        "over the margin, or a severe regression. Default: fail.",
    )
    hunt: Option[float | None] = Option(
        parse_seconds,
        None,
        "SECONDS",
        "The time budget of a search of the corpus for words that one ASR misses and another "
        "recognises. The next hunt resumes it.",
    )
    speechglue: Option[tuple[str, ...]] = Option(
        parse_names,
        (),
        "TASKS",
        "Probes to run: cola, sst2, mrpc, qqp, stsb, mnli, qnli, rte, wnli or all of GLUE; the "
        "built-in acceptability and sentiment, which need no download; or NAME=FILE.",
        repeat="append",
    )
    speechglue_data: Option[str | None] = Option(
        parse_string,
        None,
        "SOURCE",
        "A directory in GLUE's layout. Default: GLUE from the hub.",
        repeat="error",
    )
    speechglue_upstream: Option[tuple[str, ...]] = Option(
        parse_names,
        (),
        "NAMES",
        "The probes' input features: encoder[:MODEL], transcript, fbank, phoneme, "
        "random[:MODEL], text. Default: encoder, or transcript for a black box.",
        repeat="append",
    )
    speechglue_protocol: Option[str] = Option(
        make_choice_parser("quick", "full"),
        "quick",
        "quick|full",
        "A linear head on a sample (default), or the paper's.",
    )
    speechglue_train: Option[int | None] = Option(
        make_int_parser(2),
        None,
        "N",
        "A probe's training examples. Default: 500, or all with the full protocol.",
    )
    speechglue_test: Option[int | None] = Option(
        make_int_parser(2),
        None,
        "N",
        "A probe's test examples. Default: 200, or all with the full protocol.",
    )
    speechglue_steps: Option[int | None] = Option(
        make_int_parser(1),
        None,
        "N",
        "The full protocol's training steps. Default: 50,000 or 150,000.",
    )
    speechglue_text_model: Option[str] = Option(
        parse_string,
        "distilbert/distilbert-base-uncased",
        "MODEL",
        "The text encoder of the text and transcript upstreams. Default: DistilBERT.",
        repeat="error",
    )
    speechglue_above_chance: Option[bool] = Option(
        parse_bool,
        False,
        "true|false",
        "test_speechglue fails unless the model's upstreams are above chance. Default: false.",
    )
    limit: Option[int | None] = Option(
        make_int_parser(1), None, "N", "Use a seeded sample of N utterances."
    )
    seed: Option[int] = Option(make_int_parser(0), 0, "N", "The seed of every sample. Default: 0.")
    normalizer: Option[str] = Option(
        make_regex_parser(
            r"default|whisper|none|py:.+", "default, whisper, none or py:MODULE:NAME"
        ),
        "default",
        "NAME",
        "How text is normalised before scoring: default, whisper, none or py:MODULE:NAME.",
    )
    language: Option[str] = Option(
        make_regex_parser(r"[A-Za-z]{2,3}([-_]\w+)*", "a language code, such as en, de or zh-CN"),
        "en",
        "CODE",
        "The language of the speech, for decoding and scoring. Default: en.",
    )
    max_wer: Option[float | None] = Option(
        parse_rate,
        None,
        "RATE",
        "test_accuracy fails over this WER. Default: 0.15 on the built-in corpus, else no limit.",
    )
    max_rate: Option[Mapping[str, float]] = Option(
        parse_rate_limits,
        {},
        "METRIC=RATE",
        "test_accuracy fails over this rate of a metric, as in cer=5%%. Repeatable.",
        repeat="append",
    )
    max_witnessed: Option[float | None] = Option(
        parse_rate,
        None,
        "RATE",
        "test_differential fails over this rate of corroborated errors. Default: 0.10 on the "
        "built-in corpus, else no limit.",
    )
    max_ragged: Option[float] = Option(
        parse_rate,
        0.5,
        "RATE",
        "test_accuracy fails when over this fraction of utterances end, or start, with a "
        "deletion or an insertion. Default: significantly over 0.5.",
    )
    max_broken: Option[float] = Option(
        parse_rate,
        0.05,
        "RATE",
        "test_metamorphic fails when over this fraction of unchanged words become errors. "
        "Default: 0.05.",
    )
    max_increase: Option[float] = Option(
        parse_rate,
        0.15,
        "RATE",
        "test_robustness fails when a telephone channel, or joining utterances, adds over this "
        "much WER. Default: 0.15.",
    )
    follow_ups: Option[int | None] = Option(
        make_int_parser(1),
        None,
        "N",
        "How many transformed sentences test_metamorphic synthesizes. Default: half the corpus "
        "size, and at least 30.",
    )
    report: Option[Path | None] = Option(
        parse_path,
        None,
        "DIR",
        "Write index.html, summary.md, report.json, CSV tables and audio into DIR.",
    )
    report_clips: Option[int] = Option(
        make_int_parser(0),
        100,
        "N",
        "The maximum number of audio files in the report; 0 copies none. Default: 100.",
    )
    cache: Option[Path | Literal["off"] | None] = Option(
        parse_path_or_off,
        None,
        "DIR|off",
        "Where speech and transcripts are kept between runs. Default: the user's cache directory.",
    )
    cache_limit: Option[int] = Option(
        parse_size,
        10 * 10**9,
        "SIZE",
        "The size to which the cache is trimmed after a run, least recently used first. "
        "Default: 10GB. See also: python -m pytest_asrdiff cache show|clear.",
    )
    workers: Option[int | str | None] = Option(
        parse_workers,
        None,
        "N|SCHEDULER_URL",
        "Run models in N local processes, or on the workers of a Dask scheduler. Default: auto, "
        "one thread per core in pytest's process.",
    )
    device: Option[str] = Option(
        make_regex_parser(r"auto|cpu|(cuda|mps|xpu)(:\d+)?", "auto, cpu, cuda, cuda:N, mps or xpu"),
        "auto",
        "DEVICE",
        "Where models run: cpu, cuda, cuda:N, mps or xpu. Default: a CUDA GPU if there is one.",
    )
    suite: Option[str] = Option(
        make_choice_parser("auto", "always", "only", "never"),
        "auto",
        "WHEN",
        "When to run the built-in tests: always, only, never or auto (default: when ASRs are "
        "selected, no node id is given and no collected test uses the plugin).",
    )

    def __init__(self, **values: Any) -> None:
        vars(self).update(values)

    def __replace__(self, **changes: Any) -> Settings:
        return Settings(**vars(self) | changes)

    @property
    def is_english(self) -> bool:
        return get_primary_language(self.language) == "en"

    @property
    def cache_directory(self) -> Path | None:
        if self.cache is None:
            import platformdirs

            return platformdirs.user_cache_path("pytest-asrdiff", appauthor=False)
        return self.cache if isinstance(self.cache, Path) else None

    @property
    def voices(self) -> tuple[Spec, ...]:
        return self.tts or (self.parse_spec("tts", "piper"),)

    def get_base_directory(self, name: str) -> Path:
        """Return the directory that relative paths in the option `name` start from."""
        if self.config_file is None or name in self.from_flags:
            return self.working_directory
        return self.config_file.parent

    def parse_spec(self, role: Role, text: str, directory: Path | None = None) -> Spec:
        """Parse `text`, and apply the config's table for its label."""
        from pytest_asrdiff.config.spec import Spec

        spec = Spec.parse(role, text, directory or self.working_directory)
        options = dict(self.tables.get((role, spec.label), {}))
        definition = options.pop("spec", None)
        if definition is not None and spec.label == spec.body:
            assert self.config_file is not None
            spec = replace(Spec.parse(role, definition, self.config_file.parent), label=spec.label)
        return replace(spec, options=options)


OPTIONS: dict[str, Option[Any]] = {
    name: option for name, option in vars(Settings).items() if isinstance(option, Option)
}


def get_primary_language(code: str) -> str:
    """`en` for `en-US` or `en_GB`."""
    return code.replace("_", "-").partition("-")[0].lower()


def normalize_option_name(key: str) -> str:
    """Return `max_wer` for `--asr-max-wer`, `asr-max-wer` or `max-wer`."""
    return key.removeprefix("--").replace("-", "_").removeprefix("asr_")


def load_settings(
    flags: Mapping[str, object], *, working_directory: Path, root_directory: Path
) -> Settings:
    """Merge the raw values of `flags` into the config that is nearest to `root`."""
    file = find_pyproject(root_directory)
    config = _read_config(file) if file else {}
    values: dict[str, Any] = {}
    tables: dict[tuple[Role, str], Mapping[str, Any]] = {}
    if file:
        for role in _ROLES:
            # TOML can't give one key both a list and tables, so a table selects with `spec`.
            if isinstance(by_label := config.get(role), dict):
                _validate_tables(role, by_label, file)
                tables |= {(role, label): table for label, table in by_label.items()}
                config[role] = [label for label, table in by_label.items() if "spec" in table]
        for name, value in config.items():
            source = f"{file}: {name.replace('_', '-')} = {value!r}"
            values[name] = _parse_option(name, value, file.parent, source)
    config_limits = values.get("max_rate", {})
    for flag, value in flags.items():
        source = f"{flag}={','.join(value) if isinstance(value, list) else value}"
        values[normalize_option_name(flag)] = _parse_option(
            normalize_option_name(flag), value, working_directory, source
        )
    if config_limits:  # A flag for one metric keeps the limits of the others.
        values["max_rate"] = config_limits | values["max_rate"]
    if "update" in values and "baseline" not in values:
        raise SettingError("--asr-update: there is no file to record. Add --asr-baseline=FILE.")
    settings = Settings(
        working_directory=working_directory,
        config_file=file if config else None,
        from_flags=frozenset(map(normalize_option_name, flags)),
        explicit=frozenset(values),
        tables=tables,
        **values,
    )
    specs = {role: _parse_specs(settings, role, values.get(role, ())) for role in _ROLES}
    return replace(settings, **specs)


def find_pyproject(start: Path) -> Path | None:
    candidates = (directory / "pyproject.toml" for directory in (start, *start.parents))
    return next((file for file in candidates if file.is_file()), None)


def _read_config(file: Path) -> dict[str, Any]:
    import tomllib

    try:
        tool = tomllib.loads(file.read_text(encoding="utf-8-sig")).get("tool", {})
    except ValueError as error:
        raise SettingError(f"{file}: not valid TOML in UTF-8 ({error}). Correct it.") from None
    for wrong_name in ("pytest-asrdiff", "pytest_asrdiff"):
        if wrong_name in tool:
            raise SettingError(f"{file}: [tool.{wrong_name}] is not read. Name it [tool.asrdiff].")
    config: dict[str, Any] = {}
    for key, value in tool.get("asrdiff", {}).items():
        name = normalize_option_name(key)
        if name not in OPTIONS:
            known_keys = [option.replace("_", "-") for option in OPTIONS]
            raise SettingError(
                f"{file}: [tool.asrdiff] has no key {key!r}.{suggest_name(name, known_keys)} "
                f"Known: {', '.join(known_keys)}."
            )
        if name == "update":
            raise SettingError(
                f"{file}: with {key!r} in the config, every run would record and none would be "
                "gated. Remove it, and pass --asr-update when you mean to record."
            )
        if name in config:
            raise SettingError(f"{file}: {key!r} repeats a setting under another name. Keep one.")
        config[name] = value
    return config


def _validate_tables(role: Role, tables: dict[str, Any], file: Path) -> None:
    for label, table in tables.items():
        if not isinstance(table, dict) or not isinstance(table.get("spec", ""), str):
            raise SettingError(
                f"{file}: {role}.{label} = {table!r} is not a backend's table. "
                f'Write [tool.asrdiff.{role}.LABEL], with spec = "..." and its options below it.'
            )


def _parse_option(name: str, value: object, directory: Path, source: str) -> Any:
    try:
        parsed = OPTIONS[name].parse(value)
    except ValueError as error:
        raise SettingError(f"{source}: {error}") from None
    return directory / parsed if isinstance(parsed, Path) else parsed


def _parse_specs(settings: Settings, role: Role, arguments: tuple[str, ...]) -> tuple[Spec, ...]:
    from pytest_asrdiff.config.spec import split_specs

    specs: dict[str, Spec] = {}
    for argument in arguments:
        for text in split_specs(argument):
            spec = settings.parse_spec(role, text, settings.get_base_directory(role))
            if not spec.kind:
                raise SettingError(f"--{role}={argument}: one entry is empty. Fill or remove it.")
            if spec.label in specs:
                raise SettingError(
                    f"{spec}: {spec.label!r} is selected twice. Remove one, or give each "
                    f"its own label: --{role}=old=SPEC,new=SPEC."
                )
            specs[spec.label] = spec
    return tuple(specs.values())
