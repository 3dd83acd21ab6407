import pytest

PAIR = "Box {n} is n't open .\tDoor {n} is shut ."
ENTAILMENT = ("entailment", "not_entailment")
# The header, the row template and the labels of each task, with the columns in GLUE's order.
GLUE_LAYOUTS = {
    "CoLA": (None, "gj04\t{label}\t*\tBox {n} is open.", (0, 1)),
    "SST-2": ("sentence\tlabel", "Box {n} is n't open .\t{label}", (0, 1)),
    "MRPC": ("Quality\t#1 ID\t#2 ID\t#1 String\t#2 String", "{label}\t1\t2\t" + PAIR, (0, 1)),
    "QQP": ("id\tquestion1\tquestion2\tis_duplicate", None, (0, 1)),
    "STS-B": ("index\tsentence1\tsentence2\tscore", None, (0, 0.8, 1.5, 2.25, 4, 5)),
    "MNLI": (
        "index\tsentence1\tsentence2\tgold_label",
        None,
        ("entailment", "neutral", "contradiction"),
    ),
    "QNLI": ("index\tquestion\tsentence\tlabel", None, ENTAILMENT),
    "RTE": ("index\tsentence1\tsentence2\tlabel", None, ENTAILMENT),
    "WNLI": ("index\tsentence1\tsentence2\tlabel", None, (0, 1)),
}


@pytest.fixture
def glue_directory(tmp_path):
    """Synthetic rows in the layout of GLUE's download: 12 to train on and 6 per dev set."""
    root = tmp_path / "glue"
    for name, (header, template, labels) in GLUE_LAYOUTS.items():
        splits = {"train": range(12), "dev": range(12, 18)}
        if name == "MNLI":
            splits |= {"dev_matched": splits.pop("dev"), "dev_mismatched": range(18, 24)}
        (root / name).mkdir(parents=True)
        row_template = template or "{n}\t" + PAIR + "\t{label}"
        for split, numbers in splits.items():
            rows = [row_template.format(n=n, label=labels[n % len(labels)]) for n in numbers]
            (root / name / f"{split}.tsv").write_text("\n".join(filter(None, [header, *rows])))
    return root
