"""How `mplan import` learns the vocabulary from a tokenizer's files."""

import json

from support.importing import LAUNCH, config_of, imported, refusal
from support.product import ROOT

UNTOKENIZED = LAUNCH.replace("--tokenizer-type NullTokenizer --vocab-size 100", "")


def test_the_vocabulary_is_read_from_sentencepiece_through_a_mount(tmp_path):
    import sentencepiece

    (tmp_path / "host").mkdir()
    sentencepiece.SentencePieceTrainer.train(
        input=ROOT / "LICENSE", model_prefix=tmp_path / "host/sp", vocab_size=321, minloglevel=2
    )
    flags = "--tokenizer-type Llama2Tokenizer --tokenizer-model /in/sp.model"
    script = f"srun --container-image a --container-mounts /cluster:/in {UNTOKENIZED} {flags}"
    assert config_of(tmp_path, script, "--path-map", "/cluster=host")["model"]["vocab"] == 321
    report, messages = imported(tmp_path, script)
    assert report["config"]["model"]["vocab"] == 32000
    assert "the tokenizer's file was not read" in messages


def test_the_end_token_is_read_from_the_tokenizer(tmp_path):
    import sentencepiece
    import tokenizers

    def end_token(flags):
        config = config_of(tmp_path, f"{UNTOKENIZED} --eod-mask-loss {flags}")
        return config["data"]["documents"]["end_token"]

    for end in (2, 5):
        sentencepiece.SentencePieceTrainer.train(
            input=ROOT / "LICENSE", model_prefix=tmp_path / "sp", vocab_size=321, minloglevel=2, eos_id=end
        )
        assert end_token("--tokenizer-type GPTSentencePieceTokenizer --tokenizer-model sp.model") == end

    tokenizer = tokenizers.ByteLevelBPETokenizer()
    special = ["<a>", "<|endoftext|>"]
    tokenizer.train(str(ROOT / "LICENSE"), vocab_size=400, show_progress=False, special_tokens=special)
    tokenizer.save_model(str(tmp_path))
    assert end_token("--vocab-file vocab.json --merge-file merges.txt") == 1
    (tmp_path / "odd.json").write_text('{"a": 0, "<|endoftext|>": 1e300}')
    assert end_token("--vocab-file odd.json --merge-file merges.txt") == 50256
    assert end_token("--vocab-file elsewhere.json --merge-file merges.txt") == 50256

    tokenizer.add_special_tokens(["<end>"])
    (tmp_path / "hf").mkdir()
    tokenizer.save(str(tmp_path / "hf/tokenizer.json"))
    flags = "--tokenizer-type HuggingFaceTokenizer --tokenizer-model hf"
    for token, encoding in (("<end>", "utf-8"), ({"content": "<end>"}, "utf-8-sig")):
        (tmp_path / "hf/tokenizer_config.json").write_text(json.dumps({"eos_token": token}), encoding)
        assert end_token(flags) == tokenizer.token_to_id("<end>")
    (tmp_path / "hf/tokenizer_config.json").write_text('{"eos_token": [')
    assert "[unknown-end-token]" in refusal(tmp_path, f"{UNTOKENIZED} --eod-mask-loss {flags}")


def test_the_vocabulary_is_read_from_hugging_faces_files(tmp_path):
    import tokenizers

    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train(str(ROOT / "LICENSE"), vocab_size=400, show_progress=False)
    tokenizer.save_model(str(tmp_path))
    script = f"{UNTOKENIZED} --vocab-file vocab.json --merge-file merges.txt"
    assert config_of(tmp_path, script)["model"]["vocab"] == tokenizer.get_vocab_size()

    tokenizer.add_special_tokens(["<a>", "<b>"])
    (tmp_path / "hf").mkdir()
    tokenizer.save(str(tmp_path / "hf/tokenizer.json"))
    both = f"{script} --tokenizer-type GPT2BPETokenizer --tokenizer-model hf"
    assert config_of(tmp_path, both)["model"]["vocab"] == tokenizer.get_vocab_size() - 2
    assert "[unknown-vocabulary]" in refusal(
        tmp_path, f"{script} --tokenizer-type HuggingFaceTokenizer --tokenizer-model elsewhere"
    )
    script = f"{UNTOKENIZED} --tokenizer-type HuggingFaceTokenizer --tokenizer-model hf"
    assert config_of(tmp_path, script)["model"]["vocab"] == tokenizer.get_vocab_size()

    (tmp_path / "hf/tokenizer.json").write_text("{")
    assert "--set model.vocab=VALUE" in refusal(tmp_path, script)
