"""mdata's ids against those of Hugging Face's `tokenizers` and `transformers`, and of `sentencepiece`."""

import functools
import gzip
import json
import os
import random
import shutil
import struct
import subprocess
import tarfile
import tempfile
from io import BytesIO
from pathlib import Path

import httpx
import numpy as np
import pytest
import sentencepiece
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, processors, trainers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Metaspace, Sequence, Split
from transformers import AutoTokenizer

from support.product import run

CACHE = Path(os.environ.get("MPLAN_CACHE", Path.home() / ".cache/mplan"))
DICTIONARY = Path("/usr/share/dictd/gcide.dict.dz")
END = "<|endoftext|>"

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LLAMA3 = (
    CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN2 = LLAMA3.replace("{1,3}", "")
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
BY_CASE = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+{CONTRACTIONS}?|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
WITH_GAPS = r"[!-/\[\\\]^_`{|}~][A-Za-z]+|[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|[^\S\n]+$|^\d\P{L}|[\t-]{2}"
QWEN3_5 = QWEN2.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
GPT_OSS = BY_CASE.replace(f"{LOWER}*", f"{LOWER}*{CONTRACTIONS}?")
KIMI = r"[\p{Han}]+|" + GPT_OSS.replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]").replace("/]", "]")
DEEPSEEK_V3 = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
    "|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
]

FRAGMENTS = [
    *" \t\n\r\v\f\x1c\x85\xa0\u1680\u180e\u2003\u200b\u2028\u2029\u202f\u3000\ufeff",
    *"\0\x04\x7f\xad\ufffd\U0010ffff'-.,!$[\\_aAzZ019",
    *["  ", "    ", " " * 25, "\r\n", "\n\n", " the", "The", "HTTPServer", "1234567", "3.14", "..."],
    *[
        "'s",
        "'S",
        "'\u017f",
        "'ll",
        "'LL",
        "'Re",
        "\u2019s",
        "'\xdf",
        "'\ufb06",
        "\u212a",
        "\u0130",
        "\u01c5",
    ],
    *["\xb2", "\xbd", "\u0663", "\u2167", "\uff11", "\ufb01", "\ufdfa", "\u2126", "\u0958", "\u0f73"],
    *["\xe9", "e\u0301", "\u0301", "\u0323", "\u0345", "\u1100", "\u1161", "\u11a7", "\u11a8", "\uac00"],
    *["世界", "がか\u3099", "привет", "مرحبا", "नमस्ते", "🌍", "👩\u200d💻", "\u2581", "\u0120"],
    # Newer than Unicode 9, 14 and 16.
    *["\u32ff", "\u1df6", "\U00011935\U00011930", "\U000105d2\u0307", "\U00031350", "\ua7cb", "\U0001fae8"],
    *["\U00010d40", "\U00011de0", "\U000323b0"],
    *[END, "<|endoftext", "<|im_end|>", "</s>", "<unk>", "<left>", "<right>", "<both>", "<both>>", "caf\xe9"],
]


@pytest.fixture(autouse=True)
def _work_in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def manual_pages(language):
    """Read from the package itself, because minimal systems install nothing under /usr/share/man."""
    package = CACHE / "samples" / f"manpages-{language}.deb"
    if not package.exists():
        package.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=package.parent) as folder:
            try:
                subprocess.run(["apt-get", "download", package.stem], cwd=folder, check=True)
            except (OSError, subprocess.CalledProcessError) as error:
                pytest.skip(f"cannot download {package.stem}: {error}")
            next(Path(folder).glob("*.deb")).rename(package)
    with tarfile.open(
        fileobj=BytesIO(subprocess.check_output(["dpkg-deb", "--fsys-tarfile", package]))
    ) as tar:
        pages = [page for page in tar if page.isfile() and "/man/" in page.name and page.name.endswith(".gz")]
        chosen = random.Random(0).sample(pages, 30)
        return [gzip.decompress(tar.extractfile(page).read()).decode()[:8000] for page in chosen]


@functools.cache
def english():
    with gzip.open(DICTIONARY) as file:
        text = file.read(200_000).decode("latin-1")
    return [text[start : start + 2000] for start in range(0, len(text), 2000)]


@functools.cache
def multilingual():
    return english() + [page for language in ("de", "ja", "ru", "zh") for page in manual_pages(language)]


@functools.cache
def awkward():
    generator = random.Random(1)
    return ["".join(generator.choices(FRAGMENTS, k=generator.randint(1, 12))) for _ in range(4000)]


def download(model, *names):
    folder = Path(model).name
    Path(folder).mkdir()
    for name in names:
        try:
            shutil.copy(hf_hub_download(model, name), folder)
        except (OSError, httpx.HTTPError) as error:
            pytest.skip(f"cannot download {name} of {model}: {error}")
    return Path(folder)


def tokenize(tokenizer, texts, *options, status=0):
    Path("in.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return run(
        "mdata",
        "tokenize",
        "in.jsonl",
        "-o",
        "out",
        "--force",
        "--tokenizer",
        tokenizer,
        *options,
        status=status,
    )


def read_ids():
    index = Path("out.idx").read_bytes()
    code, count = struct.unpack_from("<BQ", index, 17)
    tokens = np.fromfile("out.bin", {8: "<u2", 4: "<i4"}[code])
    return [part.tolist() for part in np.split(tokens, np.frombuffer(index, "<i4", count, 34).cumsum()[:-1])]


def encode(reference, texts):
    if isinstance(reference, Tokenizer):
        return [result.ids for result in reference.encode_batch_fast(texts, add_special_tokens=False)]
    return reference.encode(texts)


def assert_same_ids(path, reference, texts, end, *options, start=()):
    tokenize(path, texts, *options)
    expected = [(text, ids) for text, ids in zip(texts, encode(reference, texts), strict=True) if ids]
    for (text, ids), ours in zip(expected, read_ids(), strict=True):
        if ours != [*start, *ids, end]:
            pytest.fail(f"{text[:200]!a} gives {ours[:50]}, not {[*start, *ids, end][:50]}")


def assert_same_as_saved(tokenizer, texts):
    tokenizer.save("tokenizer.json")
    saved = Tokenizer.from_file("tokenizer.json")
    assert_same_ids("tokenizer.json", saved, texts, saved.token_to_id(END), start=saved.encode("").ids)


def assert_same_as_transformers(folder, texts, loaded=None):
    loaded = loaded or AutoTokenizer.from_pretrained(folder)
    start = [id for id in loaded.encode("") if id != loaded.eos_token_id]
    assert_same_ids(folder, loaded.backend_tokenizer, texts, loaded.eos_token_id, start=start)


def fingerprint(tokenizer):
    tokenize(tokenizer, ["a"])
    return json.loads(run("mdata", "inspect", "out", "--json").stdout)["tokenizer"]["fingerprint"]


def test_gpt2():
    folder = download("openai-community/gpt2", "tokenizer.json", "vocab.json", "merges.txt")
    reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert_same_ids(folder, reference, multilingual() + awkward(), 50256)
    assert_same_ids(folder / "vocab.json", reference, multilingual() + awkward(), 50256)
    assert fingerprint(folder) == fingerprint(folder / "vocab.json") != fingerprint("bytes")


def test_smollm2():
    folder = download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json", "tokenizer_config.json")
    reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert_same_ids(folder, reference, multilingual() + awkward(), reference.token_to_id("<|im_end|>"))


def test_smollm3():
    """Its vocabulary and rules are Llama 3's."""
    folder = download("HuggingFaceTB/SmolLM3-3B", "tokenizer.json", "tokenizer_config.json")
    reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert_same_ids(folder, reference, multilingual() + awkward(), reference.token_to_id("<|im_end|>"))


def test_t5():
    folder = download("google-t5/t5-small", "spiece.model", "tokenizer.json", "tokenizer_config.json")
    reference = sentencepiece.SentencePieceProcessor(str(folder / "spiece.model"))
    texts = [*multilingual()[::2], *awkward(), "a<extra_id_7> b"]
    assert_same_ids(folder / "spiece.model", reference, texts, 1)
    assert_same_ids(folder, Tokenizer.from_file(str(folder / "tokenizer.json")), texts, 1)
    AutoTokenizer.from_pretrained(folder).save_pretrained("saved")
    assert_same_as_transformers("saved", texts + every_character())
    assert fingerprint("saved") == fingerprint(folder / "spiece.model")


def train_sentencepiece(**options):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(english()), model_prefix="own", vocab_size=800, minloglevel=2, **options
    )
    return sentencepiece.SentencePieceProcessor("own.model")


LLAMA2 = {
    "model_type": "bpe",
    "byte_fallback": True,
    "split_digits": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
    "user_defined_symbols": ["<both>"],
}


def test_sentencepiece_in_llama2s_style():
    assert_same_ids("own.model", train_sentencepiece(**LLAMA2), multilingual() + awkward(), 2)


def write_llama_folder(**settings):
    train_sentencepiece(**LLAMA2)
    Path("llama").mkdir()
    shutil.copy("own.model", "llama/tokenizer.model")
    Path("llama/tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "LlamaTokenizer"} | settings)
    )


@pytest.mark.parametrize(
    "settings",
    [{"add_bos_token": True}, {"legacy": True}, {"add_prefix_space": False, "add_bos_token": False}],
)
def test_a_llama_folder_before_and_after_transformers_saves_it(settings):
    added = {"800": {"content": "<|im_end|>", "special": True}, "801": {"content": "<left>", "lstrip": True}}
    write_llama_folder(added_tokens_decoder=added, **settings)
    texts = multilingual()[::8] + awkward()
    assert_same_as_transformers("llama", texts)
    assert (read_ids()[0][0] == 1) == settings.get("add_bos_token", False)
    loaded = AutoTokenizer.from_pretrained("llama")
    loaded.add_tokens(["caf\xe9"])
    loaded.save_pretrained("saved")
    Path("saved/tokenizer.model").unlink(missing_ok=True)
    # transformers does not save `legacy`, so what it loads again may differ from what it saved.
    assert_same_as_transformers("saved", texts, loaded)
    assert fingerprint("saved") == fingerprint("llama") == fingerprint("own.model")


def test_tokens_that_only_added_tokens_json_holds():
    write_llama_folder(pad_token="<right>")
    Path("llama/added_tokens.json").write_text('{"<right>": 800, "<left>": 801}')
    assert_same_as_transformers("llama", awkward())


def test_the_start_token_and_its_switch():
    def ids(tokenizer, *options):
        tokenize(tokenizer, ["", "a"], *options)
        return read_ids()

    write_llama_folder(add_bos_token=True)
    (plain,) = ids("own.model")
    assert ids("llama") == ids("llama", "--bos") == ids("own.model", "--bos") == [[1, *plain]]
    assert ids("llama", "--no-bos") == [plain]
    assert "has no start token" in tokenize("bytes", ["a"], "--bos", status=1).stderr


@pytest.mark.parametrize(
    "processor",
    [
        processors.ByteLevel(),
        processors.RobertaProcessing((END, 256), ("<a>", 257)),
        processors.Sequence(
            [
                processors.ByteLevel(),
                processors.TemplateProcessing(
                    f"<b> <a> $A {END}", special_tokens=[(END, 256), ("<a>", 257), ("<b>", 258)]
                ),
            ]
        ),
    ],
)
def test_post_processors(processor):
    tokenizer = untrained(then_bytes())
    tokenizer.add_special_tokens(["<a>", "<b>"])
    tokenizer.post_processor = processor
    tokenizer.save("tokenizer.json")
    tokenize(".", ["a"])
    assert read_ids() == [[*(id for id in tokenizer.encode("a").ids if id != 256), 256]]


MARK = "\u2581"
TO_MARKS = normalizers.Replace(" ", MARK)
SENTENCEPIECE_STYLES = {
    "legacy": (normalizers.Sequence([normalizers.Prepend(MARK), TO_MARKS]), None),
    "gemma": (TO_MARKS, Split(" ", "merged_with_previous")),
    "joined": (None, Split(" ", "merged_with_previous")),
    "first": (normalizers.Strip(), Metaspace(prepend_scheme="first")),
    "squeezed": (normalizers.Replace(Regex(" {2,}"), " "), Metaspace(split=False)),
}


@pytest.mark.parametrize("style", SENTENCEPIECE_STYLES)
@pytest.mark.parametrize("kind", ["bpe", "bpe-across-spaces", "bpe-without-bytes", "unigram"])
def test_sentencepiece_styles_in_json(style, kind):
    special = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
    options = {"vocab_size": 900, "special_tokens": special, "show_progress": False}
    if kind == "unigram":
        tokenizer, trainer = (
            Tokenizer(models.Unigram()),
            trainers.UnigramTrainer(unk_token="<unk>", **options),
        )
    else:
        tokenizer, trainer = (
            Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True)),
            trainers.BpeTrainer(**options),
        )
    tokenizer.pre_tokenizer = Metaspace(split=kind != "bpe-across-spaces")
    tokenizer.train_from_iterator(english()[:10], trainer)
    description = json.loads(tokenizer.to_str()) | {"added_tokens": []}
    description["model"]["byte_fallback"] = kind != "bpe-without-bytes"
    tokenizer = Tokenizer.from_str(json.dumps(description))
    tokenizer.normalizer, tokenizer.pre_tokenizer = SENTENCEPIECE_STYLES[style]
    tokenizer.add_tokens([AddedToken(END, special=True), *STRIPPING])
    assert_same_as_saved(tokenizer, english()[:20] + awkward()[:1500])


def test_sentencepiece_without_an_end_token():
    reference = train_sentencepiece(model_type="bpe", eos_id=-1)
    assert "`--eod`" in tokenize("own.model", ["a"], status=1).stderr
    assert "not in the vocabulary" in tokenize("own.model", ["a"], "--eod", "</s>", status=1).stderr
    assert_same_ids("own.model", reference, english(), 1, "--eod", "<s>")


def test_a_sentencepiece_model_with_a_zeroed_piece_is_named():
    train_sentencepiece(model_type="unigram", user_defined_symbols=["<both>"])
    model = Path("own.model")
    model.write_bytes(model.read_bytes().replace(b"<both>", bytes(6)))
    assert "own.model: SentencePiece cannot load it" in tokenize(model, ["a"], status=1).stderr


def split(pattern, behavior="isolated", invert=False):
    return Split(Regex(pattern), behavior, invert)


def then_bytes(*steps, add_prefix_space=False):
    return Sequence([*steps, ByteLevel(add_prefix_space=add_prefix_space, use_regex=False)])


STRIPPING = [
    AddedToken("<left>", lstrip=True, special=True),
    AddedToken("<right>", rstrip=True, special=True),
    AddedToken("<both>", lstrip=True, rstrip=True, normalized=True),
    AddedToken("<both>>", normalized=True),
    AddedToken("cafe\u0301", normalized=True),
    AddedToken("\ufb01", normalized=False),
]
SPACES = [AddedToken(" " * count, normalized=True) for count in range(24, 1, -1)]

STYLES = {
    "llama3": {"cuts": then_bytes(split(LLAMA3)), "model": {"ignore_merges": True}},
    "qwen2": {"cuts": then_bytes(split(QWEN2)), "normalizer": normalizers.NFC()},
    "qwen3.5": {"cuts": then_bytes(split(QWEN3_5)), "normalizer": normalizers.NFC()},
    "gpt-oss": {"cuts": then_bytes(split(GPT_OSS)), "model": {"ignore_merges": True}},
    "kimi": {"cuts": then_bytes(split(KIMI)), "model": {"ignore_merges": True}},
    "deepseek-v3": {"cuts": then_bytes(*map(split, DEEPSEEK_V3)), "normalizer": normalizers.Sequence([])},
    "olmo2": {"cuts": then_bytes(split(LLAMA3, "removed", invert=True))},
    "neox": {"cuts": ByteLevel(add_prefix_space=False), "normalizer": normalizers.NFC(), "added": SPACES},
    "by-case": {"cuts": then_bytes(split(BY_CASE, "removed", invert=True))},
    "with-gaps": {"cuts": then_bytes(split(r"[一-龥\u3040-\x{30ff}]+"), split(WITH_GAPS))},
    "literal": {"cuts": then_bytes(Split(".", "removed"), Split(" ", "isolated"), add_prefix_space=True)},
    "digit-runs": {"cuts": Sequence([Digits(), ByteLevel(add_prefix_space=True)]), "added": STRIPPING},
    "stripping": {
        "cuts": ByteLevel(add_prefix_space=False),
        "normalizer": normalizers.Sequence([normalizers.NFD(), normalizers.NFKC()]),
        "added": [*STRIPPING, AddedToken("\n\n", normalized=False)],
    },
    "dropped-bytes": {"cuts": ByteLevel(), "all_bytes": False},
    "unknown": {"cuts": ByteLevel(), "all_bytes": False, "model": {"unk_token": END}},
    "fused-unknown": {"cuts": ByteLevel(), "all_bytes": False, "model": {"unk_token": END, "fuse_unk": True}},
}


def train(cuts, normalizer=None, added=(), model=None, all_bytes=True):
    tokenizer = Tokenizer(models.BPE(**model or {}))
    # Training without cuts gives merges across them, so a wrong cut changes the ids.
    tokenizer.pre_tokenizer = then_bytes()
    alphabet = ByteLevel.alphabet() if all_bytes else []
    trainer = trainers.BpeTrainer(
        vocab_size=2500, special_tokens=[END], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(english()[:20] + (awkward() if all_bytes else []), trainer)
    tokenizer.pre_tokenizer = cuts
    if normalizer is not None:
        tokenizer.normalizer = normalizer
    tokenizer.add_tokens(list(added))
    tokenizer.post_processor = processors.TemplateProcessing(f"{END} $A", special_tokens=[(END, 0)])
    return tokenizer


@pytest.mark.parametrize("style", STYLES)
def test_trained_tokenizers(style):
    assert_same_as_saved(train(**STYLES[style]), multilingual()[::4] + awkward())


def untrained(cuts, words=(), merges=(), **options):
    tokens = dict.fromkeys([*sorted(ByteLevel.alphabet()), *words, *map("".join, merges)])
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, list(merges), **options))
    tokenizer.pre_tokenizer = cuts
    tokenizer.add_special_tokens([END])
    return tokenizer


def every_character(context="{0}"):
    """All planes that hold characters, but for private use."""
    codes = [*range(0xD800), *range(0xF900, 0x34000), *range(0xE0000, 0xE0200)]
    characters = [context.format(chr(code)) for code in codes]
    return ["".join(characters[start : start + 40]) for start in range(0, len(characters), 40)]


CATEGORIES = ["L", "Lu", "Ll", "Lt", "Lm", "Lo", "M", "N", "Nl", "No", "P", "S", "Z", "Han"]


@pytest.mark.parametrize(
    "members", [r"\s", r"\S", r"\d", r"\p{Lo}\p{M}&&[^\p{Han}]", *(rf"\p{{{name}}}" for name in CATEGORIES)]
)
def test_classes_agree_on_every_character(members):
    assert_same_as_saved(untrained(then_bytes(split(f"[{members}]+", "removed", True))), every_character())


def test_digits_agree_on_every_character():
    assert_same_as_saved(untrained(then_bytes(Digits(True), add_prefix_space=True)), every_character())


@pytest.mark.parametrize("form", ["NFC", "NFD", "NFKC", "NFKD"])
def test_normalization_agrees_on_every_character(form):
    tokenizer = untrained(then_bytes())
    tokenizer.normalizer = getattr(normalizers, form)()
    assert_same_as_saved(tokenizer, every_character("{0}\u0334" if form == "NFD" else "{0}"))


@pytest.mark.parametrize("ignore_merges", [False, True])
def test_a_word_that_no_merge_reaches(ignore_merges):
    tokenizer = untrained(ByteLevel(False), ["abc"], [("a", "b")], ignore_merges=ignore_merges)
    assert_same_as_saved(tokenizer, ["abc"])
    assert len(read_ids()[0]) == (2 if ignore_merges else 3)


@pytest.mark.parametrize("style", ["qwen2", "kimi"])
def test_very_long_words(style):
    letters = "".join(random.Random(2).choices("etaoin", k=300_000))
    texts = [letters, "a" * 300_000, " " * 300_000 + "x", "e" + "\u0301\u0323" * 100_000]
    assert_same_as_saved(train(**STYLES[style]), texts)


def test_a_long_plain_text_document_is_encoded_whole():
    tokenizer = train(then_bytes())
    tokenizer.save("tokenizer.json")
    text = "\n".join(["of the\n   and"] * 30_000)
    Path("long.txt").write_text(text)
    run("mdata", "tokenize", "long.txt", "-o", "out", "--tokenizer", ".")
    assert read_ids() == [[0, *encode(tokenizer, [text])[0], 0]]


@pytest.mark.parametrize(("vocab", "token_bytes"), [(65_499, 2), (65_500, 4), (70_000, 4)])
def test_the_token_type_is_megatrons(vocab, token_bytes):
    assert_same_as_saved(untrained(then_bytes(), [f"w{number}" for number in range(vocab - 257)]), ["a"])
    assert Path("out.bin").stat().st_size == 2 * token_bytes


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_gpt2_files_with_their_settings(encoding):
    tokenizer = train(ByteLevel(add_prefix_space=True), added=STRIPPING[:2])
    tokenizer.model.save(".")
    added = json.loads(tokenizer.to_str())["added_tokens"]
    config = {"add_prefix_space": True, "added_tokens_decoder": {token.pop("id"): token for token in added}}
    Path("tokenizer_config.json").write_text(json.dumps(config))
    for path in list(Path().iterdir()):
        path.write_text(path.read_text("utf-8") + "\n\n", encoding, newline="\r\n")
    assert_same_ids(".", tokenizer, awkward(), 0)


def test_merges_in_both_spellings():
    tokenizer = train(ByteLevel())
    description = json.loads(tokenizer.to_str())
    pairs = description["model"]["merges"]
    for merges in (pairs, [f"{left} {right}" for left, right in pairs]):
        description["model"]["merges"] = merges
        Path("own.json").write_text(json.dumps(description))
        assert_same_ids("own.json", tokenizer, awkward(), 0, start=[0])


def test_where_the_end_of_document_comes_from():
    def end(*options, path="."):
        tokenize(path, ["a"], *options)
        return read_ids()[0][-1]

    tokenizer = untrained(then_bytes(), ["</s>", "<a>", "<b>"])
    tokenizer.save("tokenizer.json")
    assert end() == 259
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save("tokenizer.json")
    assert "do not say which token ends a document" in tokenize(".", ["a"], status=1).stderr
    Path("config.json").write_text('{"eos_token_id": 7}')
    assert end() == 7
    Path("special_tokens_map.json").write_text('{"eos_token": {"content": "<a>"}}')
    assert end() == 257
    Path("tokenizer_config.json").write_text('{"eos_token": "<b>"}')
    assert end() == end(path="tokenizer.json") == 258
    assert (end("--eod", "</s>"), end("--eod", "3")) == (256, 3)
    assert "outside the vocabulary of 260" in tokenize(".", ["a"], "--eod", "260", status=1).stderr


def with_split(pattern, behavior="Isolated"):
    step = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": False}
    return {"pre_tokenizer.pretokenizers.0": step}


REFUSED = {
    "`Lowercase`": {"normalizer": {"type": "Lowercase"}},
    "`Punctuation`": {"pre_tokenizer.pretokenizers.0": {"type": "Punctuation"}},
    "`Other`": {"post_processor": {"type": "Other"}},
    "is damaged": {"normalizer": {"type": "Precompiled", "precompiled_charsmap": "AAAAAAAA"}},
    "after `ByteLevel`": {"pre_tokenizer.pretokenizers.0": {"type": "ByteLevel", "add_prefix_space": False}},
    "the limit is 100": {"pre_tokenizer.pretokenizers": [{"type": "Digits"}] * 101},
    "`WordPiece`": {"model.type": "WordPiece"},
    "`dropout`": {"model.dropout": 0.1},
    "`byte_fallback`": {"model.byte_fallback": True},
    "`end_of_word_suffix`": {"model.end_of_word_suffix": "</w>"},
    "`single_word`": {"added_tokens.0.single_word": True},
    "states the id 900": {"added_tokens.0.id": 900},
    "needs `ab`": {"model.merges": ["a b"]},
    "not a pair": {"model.merges": ["a b c"]},
    "`a` in the vocabulary": {"model.vocab.a": -1},
    "`<|endoftext|>` in the vocabulary": {"added_tokens.0.id": 1e300},
    "wrong type": {"model.merges": 3},
    "`MergedWithNext`": with_split("a", "MergedWithNext"),
    "empty string": with_split("a*"),
    "not valid": with_split("(a"),
    r"`\w`": with_split(r"\w+"),
    r"`\p{Thai}`": with_split(r"\p{Thai}"),
    "`{1,3}+`": with_split(r"\d{1,3}+"),
    "`&&`": with_split("[a-z&&b]"),
    "`[`": with_split("[[:alpha:]]"),
    "`(?i:ss)`": with_split("(?i:ss)"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_not_supported_is_refused_by_name(message):
    description = json.loads(untrained(then_bytes(Digits())).to_str())
    for path, value in REFUSED[message].items():
        *parents, last = (int(key) if key.isdigit() else key for key in path.split("."))
        functools.reduce(lambda node, key: node[key], parents, description)[last] = value
    Path("own.json").write_text(json.dumps(description))
    error = tokenize("own.json", ["a"], status=1).stderr
    assert "own.json: " in error
    assert message in error
    assert not list(Path().glob("out*"))
