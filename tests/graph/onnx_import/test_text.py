"""The operators on text, beside ONNX Runtime."""

import concurrent.futures
import pickle

import numpy as np
import onnx
import pytest
import skl2onnx
from skl2onnx.common.data_types import StringTensorType
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import thunkline as tl
from support import assert_same, f32, run_python
from support.graphs import one_node, peer_session
from support.values import parsed, texts

DOCUMENTS = [
    "The quick brown fox; the LAZY dog's dinner.",
    "",
    "naïve ΟΔΟΣ İstanbul Straße 日本語 ᾳ 🙂 x",
    "  a  bb,ccc , dddd  ",
    "fox fox fox quick brown quick",
    "ab abc abcd a_b 12 3.5",
]


def model_of(operator, *operands, types=("string",), **attributes):
    domain, _, operator = operator.rpartition("::")
    model, feeds = one_node(operator, *operands, outputs=len(types), **attributes)
    model.graph.node[0].domain = domain
    model.opset_import.add(domain="com.microsoft", version=1)
    for output, name in zip(model.graph.output, types, strict=True):
        output.type.tensor_type.elem_type = getattr(onnx.TensorProto, name.upper())
    return model, feeds


def assert_like_peer(model, feeds):
    ours, theirs = tl.load(model, debug=True).run(feeds), peer_session(model).run(None, feeds)
    for actual, expected in zip(ours.values(), theirs, strict=True):
        if expected.dtype == object:
            assert (actual.shape, actual.tolist()) == (expected.shape, expected.tolist())
        else:
            assert_same(actual, expected)


@pytest.mark.parametrize(
    "settings",
    [
        {"tokenexp": "[a-zA-Z0-9_]+"},
        {"tokenexp": "[^a-f]+", "mincharnum": 3},
        {"tokenexp": "a|ab|abc|(o)x"},
        {"tokenexp": r"\b\pL\w*\b", "mincharnum": 2, "mark": 1},
        {"tokenexp": "ab|bcd|ï|ïv", "mincharnum": 3},
        {"tokenexp": ".", "mark": 1},
        {"tokenexp": "nowhere", "mark": 1},
        {"separators": [""]},
        {"separators": [" ", "(,|;)", r"\."], "mincharnum": 2},
    ],
    ids=str,
)
def test_tokenizer(settings):
    settings = {"mark": 0, "mincharnum": 1, "pad_value": "#"} | settings
    documents = texts(DOCUMENTS).reshape(3, 2)
    assert_like_peer(*model_of("com.microsoft::Tokenizer", documents, **settings))


@pytest.mark.parametrize("action", ["LOWER", "UPPER", "NONE"])
@pytest.mark.parametrize("is_sensitive", [0, 1])
def test_normalizer(action, is_sensitive):
    settings = {"case_change_action": action, "is_case_sensitive": is_sensitive}
    words = texts(" ".join(DOCUMENTS).split(" "))
    settings |= {"stopwords": ["the", "Fox", "NAÏVE"], "locale": "C.UTF-8"}
    assert_like_peer(*model_of("StringNormalizer", words, **settings))


@pytest.mark.parametrize("settings", [{}, {"maxsplit": 1}, {"delimiter": ","}, {"delimiter": " "}])
def test_split(settings):
    types = "string", "int64"
    assert_like_peer(*model_of("StringSplit", texts(DOCUMENTS), types=types, **settings))


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
@pytest.mark.parametrize(("least", "most", "skips"), [(1, 3, 0), (2, 3, 2), (1, 1, 1)])
@pytest.mark.parametrize("shape", [(4, 30), (2, 2), (9,)], ids=str)
def test_ngrams(mode, least, most, skips, shape):
    tokens = np.random.default_rng(0).integers(-1, 3, shape, np.int32)
    settings = {
        "pool_int64s": [2, -1, 7, 0, 1, 1, 0, 2, 2, 0, 1, 2, 0, 1, 1, 2, 2, 2],
        "ngram_counts": [0, 3, 9],
        "ngram_indexes": [3, 1, 0, 2, 8, 7, 6, 5, 4],
        "weights": np.linspace(1, 2, 9).tolist(),
        "min_gram_length": least,
        "max_gram_length": most,
        "max_skip_count": skips,
    }
    assert_like_peer(*model_of("TfIdfVectorizer", tokens, types=["float"], mode=mode, **settings))


@pytest.mark.parametrize(
    ("x", "to"),
    [
        (f32([0.1, -2, 1e20, np.nan, -np.inf, 123456.789]), "string"),
        (np.array([-(2**63), 7]), "string"),
        (np.array([True, False]), "string"),
        (texts(["1e-3", "-INF", "NaN", "+4"]), "float"),
        (texts(["-7", "9007199254740993", "2.9"]), "int64"),
    ],
)
def test_cast(x, to):
    assert_like_peer(*model_of("Cast", x, types=[to], to=getattr(onnx.TensorProto, to.upper())))


@pytest.mark.parametrize("in_order", [0, 1])
def test_unique(in_order):
    words, types = texts(["b", "é", "a", "b", "Z", "a"]), ["string", *["int64"] * 3]
    assert_like_peer(*model_of("Unique", words, types=types, sorted=in_order))


@pytest.mark.parametrize(
    "vectorizer",
    [
        TfidfVectorizer(),
        TfidfVectorizer(ngram_range=(1, 3), stop_words=["the"], sublinear_tf=False, norm="l1"),
        CountVectorizer(binary=True, token_pattern=r"\b[a-z]{2,}\b"),
    ],
    ids=["default", "trigrams", "pattern"],
)
def test_a_pipeline_of_scikit_learn(vectorizer):
    pipeline = make_pipeline(vectorizer, LogisticRegression()).fit(DOCUMENTS, list("abcabc"))
    options = {id(vectorizer): {"locale": "C.UTF-8"}, LogisticRegression: {"zipmap": False}}
    types = [("text", StringTensorType([None, 1]))]
    model = skl2onnx.convert_sklearn(pipeline, initial_types=types, options=options)
    for documents in DOCUMENTS, ["an unseen dog"], ["?"]:
        assert_like_peer(model, {"text": texts(documents)[:, None]})


JOINED = parsed("""(int64[n] x) => (int64[n] y) <string[1] half = {"5"}> {
    spelled = Cast <to = 8> (x)
    joined = StringConcat(spelled, half)
    y = Cast <to = 7> (joined) }""")


def test_strings_between_numbers_belong_to_their_call():
    model = pickle.loads(pickle.dumps(tl.load(JOINED)))
    inputs = [np.arange(start, start + 50) for start in range(0, 2000, 50)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(model, inputs)), [x * 10 + 5 for x in inputs])
    with pytest.raises(tl.errors.UnsupportedError, match="since it makes strings"):
        model(inputs[0], out=inputs[1])


def test_a_plan_with_text_comes_from_the_cache(tmp_path):
    onnx.save(JOINED, tmp_path / "m.onnx")
    script = """
        import sys
        import thunkline as tl
        print(tl.load("m.onnx")([1, 23]), "thunkline.engine.compiler" in sys.modules)
    """
    printed = [run_python(script, cwd=tmp_path, THUNKLINE_VERIFY="").strip() for _ in range(2)]
    assert printed == ["[ 15 235] True", "[ 15 235] False"]


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ('y = RegexFullMatch <pattern = "(a"> (x)', "is no pattern of RE2"),
        ("y = Cast <to = 1> (x)", "could not convert string to float: 'a'"),
        ('y = StringNormalizer <locale = "tr_TR"> (x)', "no kernel for the locale"),
    ],
)
def test_what_has_no_answer_is_an_error(graph, message):
    with pytest.raises(tl.ThunklineError, match=message):
        tl.load(parsed(f"(string[n] x) => (y) {{ {graph} }}"))(["a"])


def test_no_pattern_takes_exponential_time():
    model, _ = one_node("RegexFullMatch", texts([""]), pattern="(a+)+b")
    assert tl.load(model)(["a" * 10_000, "aab"]).tolist() == [False, True]
