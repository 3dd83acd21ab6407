"""Tiny random checkpoints and adapters, which need no download."""

import json
import string

import numpy as np
import peft
import torch
import transformers

SAMPLES = np.random.default_rng(0).uniform(-0.5, 0.5, 16_000).astype(np.float32)


def save_model(directory, seed=0, model_class=transformers.Wav2Vec2ForCTC, **config):
    """Save a wav2vec2 with no processor, as Trainer does by default."""
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 29}
    config = transformers.Wav2Vec2Config(**sizes | config, conv_dim=[16] * 7, intermediate_size=32)
    model_class(config).save_pretrained(directory)
    return directory


def save_processor(directory, tokens=("<pad>", "<unk>", "|", *string.ascii_lowercase)):
    directory.mkdir(exist_ok=True)
    (directory / "vocab.json").write_text(json.dumps({t: index for index, t in enumerate(tokens)}))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(directory / "vocab.json")
    extractor = transformers.Wav2Vec2FeatureExtractor()
    transformers.Wav2Vec2Processor(extractor, tokenizer).save_pretrained(directory)
    return directory


def save_adapter(directory, model, config=None, seed=0):
    """Save an adapter with random weights, and return the unmerged PeftModel."""
    torch.manual_seed(seed)
    config = config or peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"])
    adapted = peft.get_peft_model(model, config).eval()
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) / 2
    adapted.save_pretrained(directory, save_embedding_layers=False)
    return adapted


def load_ctc_model(directory, **arguments):
    return transformers.Wav2Vec2ForCTC.from_pretrained(directory, **arguments)


def decode_ctc(model, processor_directory):
    processor = transformers.Wav2Vec2Processor.from_pretrained(processor_directory)
    inputs = processor(SAMPLES, sampling_rate=16_000, return_tensors="pt").to(model.dtype)
    with torch.inference_mode():
        return processor.decode(model(**inputs).logits[0].argmax(-1))


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))
