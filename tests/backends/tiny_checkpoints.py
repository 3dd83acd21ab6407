"""Tiny checkpoints of every speech-to-text family, with random weights, built offline."""

import base64
import io
import json
import re
import string

import sentencepiece
import tokenizers
import torch
import transformers as tf

WIDTH = 32
VOCAB_SIZE = 320
MAX_NEW_TOKENS = 24
SPECIAL_TOKENS = [
    *("<pad>", "<s>", "</s>", "<unk>", "<blank>", "<|audio|>", "<|begin|>", "<|end|>", "▁"),
    *("<|startofcontext|>", "<|startoftranscript|>", "<|emo:undefined|>", "<|pnc|>", "<|noitn|>"),
    *("<|notimestamp|>", "<|nodiarize|>", "<|en|>", "<|de|>", "<|ja|>", "__eng__", "__deu__"),
    *("<|lang:auto|>", "<|lang:eng_latn|>", "<|lang:deu_latn|>"),
]
TOKEN_IDS = {token: index for index, token in enumerate(SPECIAL_TOKENS)}
WIDTH_KEY = r".*(hidden|intermediate)_(size|dim.*)|.*ffn_dim|d_model|(output|codebook)_dim"
WIDTH_KEY += "|conv_channels|upsample_groups"
COUNT_KEY = r"(.*coder_)?(num_(hidden_|decoder_)?)?layers|(.*_attention|.*_value|num)_heads"
COUNT_KEY += "|num_(filters|codebooks|quantizers)"
# Applied wherever a default config, or a config nested in it, has the key.
TINY_VALUES = {
    **dict.fromkeys(["head_dim", "dim_head"], WIDTH // 2),
    **dict.fromkeys(["subsampling_conv_channels", "downsample_hidden_size"], 4),
    **dict.fromkeys(["audio_token_id", "audio_token_index"], TOKEN_IDS["<|audio|>"]),
    **dict.fromkeys(["bos_token_id", "decoder_start_token_id"], TOKEN_IDS["<s>"]),
    **dict.fromkeys(["word_boundary_layer", "word_timestamp_layer"], 0),
    "max_symbols_per_step": 2,
    "num_timestamp_prediction_layers": 1,
    "pad_token_id": TOKEN_IDS["<pad>"],
    "eos_token_id": TOKEN_IDS["</s>"],
    "blank_token_id": TOKEN_IDS["<blank>"],
    "vocab_size": VOCAB_SIZE,
    "tie_word_embeddings": False,
}
PER_LAYER_KEYS = ("layer_types", "sliding_windows")
OVERRIDES = {
    "fun_asr_nano": {"adaptor_config": {"intermediate_size": WIDTH // 4}},
    "moonshine_streaming": {"num_key_value_heads": 2},
    "granite_speech5_ctc": {"tie_word_embeddings": True},
    "kyutai_speech_to_text": {"audio_pad_token_id": 0},
    "nemo_speechlm": {"text_config": {"layer_types": ["full_attention", "mlp"]}},
    "omniasr_ctc": {"blank_token_id": TOKEN_IDS["<s>"]},
    "speech-encoder-decoder": {"decoder": {"is_decoder": True, "add_cross_attention": True}},
    "voxtral": {"audio_token_id": 24, "audio_config": {"intermediate_size": 4 * WIDTH}},
}
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for item in message.content %}"
    "{% if item.type == 'audio' %}<|audio|>"
    "{% else %}{{ item.text }}{{ item.language }}{% endif %}"
    "{% endfor %}{% endif %}{% endfor %}"
)
DECODER_TEMPLATE = (
    "{% set item = messages[0].content[1] %}"
    "<|startoftranscript|><|{{ item.language or item.source_language }}|>"
)


def save_checkpoint(directory, model_type, **overrides):
    """Save a model and its processor, and return `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    build_model(model_type, **overrides).save_pretrained(directory)
    build_processor(model_type, directory).save_pretrained(directory)
    return directory


def get_auto_class(model_type):
    config_class = tf.CONFIG_MAPPING[model_type]
    classes = tf.AutoModelForCTC, tf.AutoModelForTDT, tf.AutoModelForRNNT
    classes += tf.AutoModelForSpeechSeq2Seq, tf.AutoModelForSeq2SeqLM
    return next(cls for cls in classes if config_class in cls._model_mapping)


def build_model(model_type, **overrides):
    default = tf.AutoConfig.for_model(model_type)
    values = shrink_config(default.to_dict(), OVERRIDES.get(model_type, {}) | overrides)
    torch.manual_seed(0)
    model = get_auto_class(model_type).from_config(type(default).from_dict(values))
    # With the default initialisation, the output hardly depends on the input.
    for name, parameter in model.state_dict().items():
        if parameter.is_floating_point() and parameter.ndim > 1:
            parameter.normal_(std=2 / parameter[0].numel() ** 0.5)
        elif name.endswith(("gamma", "scale")):
            parameter.fill_(1)
    if model.can_generate():
        config = model.generation_config = tf.GenerationConfig(
            pad_token_id=0, bos_token_id=1, decoder_start_token_id=1
        )
        if hasattr(model.config, "max_symbols_per_step"):
            config.decoder_start_token_id = TOKEN_IDS["<blank>"]
            config.suppress_tokens = list(range(VOCAB_SIZE, VOCAB_SIZE + 5))  # TDT's durations.
        elif model_type == "kyutai_speech_to_text":
            config.update(audio_window_size=1, allow_custom_entries=True)
        elif model_type != "voxtral_realtime":
            config.max_new_tokens = MAX_NEW_TOKENS
        if model_type.startswith("seamless"):
            config.text_decoder_lang_to_code_id = {
                code: TOKEN_IDS[f"__{code}__"] for code in ("eng", "deu")
            }
    return model


def shrink_config(values, overrides):
    result = dict(overrides)
    for key, value in values.items():
        if isinstance(value, dict) and key.endswith(("config", "coder")):
            result[key] = shrink_config(value, overrides.get(key, {}))
        elif key in overrides:
            continue
        elif key in PER_LAYER_KEYS and value:
            result[key] = value[:2]
        elif key in ("conv_dim", "depths"):
            result[key] = [WIDTH if key == "conv_dim" else 1] * len(value)
        elif key in TINY_VALUES:
            result[key] = TINY_VALUES[key]
        elif re.fullmatch(WIDTH_KEY, key):
            result[key] = WIDTH
        else:
            result[key] = 2 if re.fullmatch(COUNT_KEY, key) else value
    return result


def build_processor(model_type, directory):
    if model_type in ("speecht5", "speech_to_text"):
        return build_sentencepiece_processor(model_type, directory)
    if model_type.startswith("voxtral"):
        return build_voxtral_processor(model_type, directory)
    tokenizer, mel_128 = build_tokenizer(), {"feature_size": 128}
    chat = {"chat_template": CHAT_TEMPLATE, "audio_token": "<|audio|>"}
    delimited_chat = chat | {"audio_bos_token": "<|begin|>", "audio_eos_token": "<|end|>"}
    grouping = build_tokenizer(tf.ParakeetTokenizer)
    match model_type:
        case "audioflamingo3":
            return tf.AudioFlamingo3Processor(
                tf.WhisperFeatureExtractor(**mel_128), tokenizer, **chat
            )
        case "canary":
            return tf.CanaryProcessor(
                tf.ParakeetFeatureExtractor(**mel_128), tokenizer, DECODER_TEMPLATE
            )
        case "cohere_asr":
            return tf.CohereAsrProcessor(tf.CohereAsrFeatureExtractor(), tokenizer)
        case "cohere_asr_v2":
            return tf.CohereAsrV2Processor(
                tf.CohereAsrFeatureExtractor(), tokenizer, tokenizer, DECODER_TEMPLATE
            )
        case "fun_asr_nano":
            return tf.FunAsrNanoProcessor(tf.FunAsrNanoFeatureExtractor(), tokenizer, **chat)
        case "glmasr":
            return tf.GlmAsrProcessor(tf.WhisperFeatureExtractor(**mel_128), tokenizer, **chat)
        case "granite_speech" | "granite_speech_plus":
            tokenizer.chat_template = CHAT_TEMPLATE
            return tf.GraniteSpeechProcessor(tf.GraniteSpeechFeatureExtractor(), tokenizer)
        case "granite_speech5_ctc":
            return tf.GraniteSpeech5Processor(tf.GraniteSpeech5FeatureExtractor(), grouping)
        case "kyutai_speech_to_text":
            return tf.KyutaiSpeechToTextProcessor(
                tf.KyutaiSpeechToTextFeatureExtractor(), tokenizer
            )
        case "lasr_ctc":
            pieces = ["<pad>", "</s>", "<unk>", *"▁", *string.ascii_letters]
            pieces += [f"x{index}" for index in range(VOCAB_SIZE - len(pieces))]
            tokenizer = tf.LasrTokenizer(vocab=[(piece, 0.0) for piece in pieces], extra_ids=0)
            return tf.LasrProcessor(tf.LasrFeatureExtractor(), tokenizer)
        case "moonshine" | "speech-encoder-decoder":
            return tf.Wav2Vec2Processor(tf.Wav2Vec2FeatureExtractor(), tokenizer)
        case "moonshine_streaming":
            return tf.MoonshineStreamingProcessor(tf.Wav2Vec2FeatureExtractor(), tokenizer)
        case "moss_transcribe_diarize":
            return tf.MossTranscribeDiarizeProcessor(
                tf.MossTranscribeDiarizeFeatureExtractor(), tokenizer, **delimited_chat
            )
        case "nemo_speechlm":
            extractor = tf.NemotronAsrStreamingFeatureExtractor(**mel_128)
            return tf.Nemotron3_5TranscribeProcessor(extractor, tokenizer, tokenizer, **chat)
        case "nemotron3_5_asr":
            return tf.Nemotron3_5AsrProcessor(tf.NemotronAsrStreamingFeatureExtractor(), grouping)
        case "nemotron_asr_streaming":
            return tf.NemotronAsrStreamingProcessor(
                tf.NemotronAsrStreamingFeatureExtractor(), grouping
            )
        case "omniasr":
            return tf.OmniASRProcessor(tf.OmniASRFeatureExtractor(), tokenizer, **chat)
        case "omniasr_ctc":
            return tf.OmniASRCTCProcessor(tf.OmniASRFeatureExtractor(), grouping)
        case "parakeet_ctc" | "parakeet_rnnt" | "parakeet_tdt":
            decoder_type = model_type.removeprefix("parakeet_")
            return tf.ParakeetProcessor(
                tf.ParakeetFeatureExtractor(), grouping, decoder_type=decoder_type
            )
        case "qwen3_asr":
            return tf.Qwen3ASRProcessor(tf.Qwen3ASRFeatureExtractor(), tokenizer, CHAT_TEMPLATE)
        case "seamless_m4t" | "seamless_m4t_v2":
            return tf.SeamlessM4TProcessor(tf.SeamlessM4TFeatureExtractor(), tokenizer)
        case "vibevoice_asr":
            return tf.VibeVoiceAsrProcessor(
                tf.VibeVoiceAcousticTokenizerFeatureExtractor(), tokenizer, **delimited_chat
            )
        case "wav2vec2-bert":
            return tf.Wav2Vec2BertProcessor(
                tf.SeamlessM4TFeatureExtractor(), build_ctc_tokenizer(directory)
            )
    return tf.Wav2Vec2Processor(tf.Wav2Vec2FeatureExtractor(), build_ctc_tokenizer(directory))


def build_tokenizer(tokenizer_class=tf.TokenizersBackend):
    pieces = [*SPECIAL_TOKENS, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    pieces += [f"Ġ{index}" for index in range(VOCAB_SIZE - len(pieces))]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(enumerate_pieces(pieces), []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL_TOKENS)
    return tokenizer_class(
        tokenizer_object=backend,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        audio_token="<|audio|>",
        audio_bos_token="<|begin|>",
        audio_eos_token="<|end|>",
    )


def enumerate_pieces(pieces):
    return {piece: index for index, piece in enumerate(pieces)}


def build_ctc_vocabulary(first_character="一", size=VOCAB_SIZE):
    characters = (chr(ord(first_character) + index) for index in range(size - 5))
    return enumerate_pieces(["<pad>", "<s>", "</s>", "<unk>", "|", *characters])


def build_ctc_tokenizer(directory, vocabulary=None, **arguments):
    (directory / "vocab.json").write_text(json.dumps(vocabulary or build_ctc_vocabulary()))
    return tf.Wav2Vec2CTCTokenizer(directory / "vocab.json", **arguments)


def build_sentencepiece_processor(model_type, directory):
    vocabulary, model = build_ctc_vocabulary(), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(list(vocabulary)[5:]),
        model_writer=model,
        model_type="char",
        vocab_size=VOCAB_SIZE,
        character_coverage=1,
        pad_id=0,
        unk_id=3,
        minloglevel=2,
    )
    (file := directory / "pieces.model").write_bytes(model.getvalue())
    if model_type == "speecht5":
        return tf.SpeechT5Processor(tf.SpeechT5FeatureExtractor(), tf.SpeechT5Tokenizer(str(file)))
    (directory / "vocab.json").write_text(json.dumps(vocabulary))
    tokenizer = tf.Speech2TextTokenizer(str(directory / "vocab.json"), str(file))
    return tf.Speech2TextProcessor(tf.Speech2TextFeatureExtractor(), tokenizer)


def build_voxtral_processor(model_type, directory):
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    special_tokens = [str(token["token_str"]) for token in Tekkenizer.DEPRECATED_SPECIAL_TOKENS]
    special_tokens += [f"<{index}>" for index in range(len(special_tokens), 24)]
    special_tokens += ["[AUDIO]", "[BEGIN_AUDIO]", "[TRANSCRIBE]", "[STREAMING_PAD]"]
    spectrogram = {"num_mel_bins": 128, "hop_length": 160, "window_size": 400}
    audio = {"sampling_rate": 16000, "frame_rate": 12.5, "audio_encoding_config": spectrogram}
    streaming = {
        "transcription_format": "streaming",
        "transcription_delay_ms": 480,
        "streaming_look_ahead_ms": 2.5,
        "streaming_look_back_ms": 52.5,
        "streaming_n_left_pad_tokens": 2,
    }
    tekken = {
        "config": {
            "pattern": r"\S+|\s+",
            "default_vocab_size": VOCAB_SIZE,
            "default_num_special_tokens": VOCAB_SIZE - 256,
            "version": "v7",
        },
        "vocab": [
            {
                "rank": rank,
                "token_bytes": base64.b64encode(bytes([rank])).decode(),
                "token_str": None,
            }
            for rank in range(256)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": token, "is_control": True}
            for rank, token in enumerate(special_tokens)
        ],
        "audio": audio | ({"chunk_length_s": 30} if model_type == "voxtral" else streaming),
    }
    (directory / "tekken.json").write_text(json.dumps(tekken))
    tokenizer = tf.MistralCommonBackend(directory / "tekken.json")
    if model_type == "voxtral":
        return tf.VoxtralProcessor(tf.WhisperFeatureExtractor(feature_size=128), tokenizer)
    return tf.VoxtralRealtimeProcessor(tf.VoxtralRealtimeFeatureExtractor(), tokenizer)
