import json


def format_value(value):
    """Format a TOML value, with tables inline."""
    if not isinstance(value, dict):
        return json.dumps(value)
    return "{" + ", ".join(f"{json.dumps(k)} = {format_value(v)}" for k, v in value.items()) + "}"


def format_table(role, spec, **options):
    """Format the config that selects one backend, labelled `it`."""
    lines = [f"{key} = {format_value(value)}" for key, value in {"spec": spec, **options}.items()]
    return "\n".join([f"[tool.asrdiff.{role}.it]", *lines])


def save_ctc_model(directory, **config):
    """Save a tiny wav2vec2 with random weights."""
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Wav2Vec2Config(**sizes, conv_dim=[16] * 7, **config)
    transformers.Wav2Vec2ForCTC(config).save_pretrained(directory)
    processor = transformers.Wav2Vec2Processor.from_pretrained("facebook/wav2vec2-base-960h")
    processor.save_pretrained(directory)
    return directory
