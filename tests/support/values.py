"""Small models with strings, sequences, optionals and maps, each with some feeds."""

import numpy as np
import onnx.parser

from support import f32, floats, i64


def parsed(graph, ml=4):
    """A model from ONNX's text format."""
    header = f'<ir_version: 9, opset_import: ["": 20, "ai.onnx.ml": {ml}]>'
    return onnx.parser.parse_model(f"{header} graph {graph}")


def texts(values):
    return np.array(values, object)


STRINGS = parsed("""
    (string[n,2] s) => (string[?,?] moved, bool[n,2] same, int64[n,2] number, float[n,2,3] hot,
                        string[n,2] renamed, string[n,2] back, undeclared)
    <string[2] pair = {"oak", "é"}, int64[1] last = {-1}> {
        same = Equal(s, pair)
        chosen = Where(same, s, pair)
        column = Gather <axis = 1> (s, last)
        joined = Concat <axis = 1> (chosen, column)
        moved = Transpose(joined)
        undeclared = Identity(column)
        number = ai.onnx.ml.LabelEncoder
            <keys_strings = ["yew", "oak", ""], values_int64s = [5, 7, 9], default_int64 = 3> (s)
        hot = ai.onnx.ml.OneHotEncoder <cats_strings = ["oak", "ash", "é"]> (s)
        renamed = ai.onnx.ml.LabelEncoder <keys_strings = ["ash"], values_strings = ["elm"]> (s)
        back = ai.onnx.ml.CategoryMapper
            <cats_strings = ["a", "b"], cats_int64s = [7, 5], default_string = "c"> (number)
    }""")
NUMBERS = parsed("""
    (float[n] x, int64[n] k) => (int64[n] coded, float[n] mapped, float[n,3] hot) {
        coded = ai.onnx.ml.LabelEncoder
            <keys_floats = [2.5, nan, -1.0], values_int64s = [1, 2, 3]> (x)
        mapped = ai.onnx.ml.LabelEncoder
            <keys_int64s = [9, -4], values_floats = [0.5, 1.5], default_float = 7.0> (k)
        hot = ai.onnx.ml.OneHotEncoder <cats_int64s = [9, 0, 2]> (k)
    }""")
MAPS = parsed("""
    (map(string, float) words, map(int64, float) slots)
    => (float[1,3] row, float[1,?] dense, float[1,4] sparse, seq(map(string, float)) by_name,
        seq(map(int64, float)) by_number) {
        row = ai.onnx.ml.DictVectorizer <string_vocabulary = ["b", "a", "c"]> (words)
        dense = ai.onnx.ml.CastMap(slots)
        sparse = ai.onnx.ml.CastMap <map_form = "SPARSE", max_map = 4> (slots)
        by_name = ai.onnx.ml.ZipMap <classlabels_strings = ["yew", "ash", "oak"]> (row)
        by_number = ai.onnx.ml.ZipMap <classlabels_int64s = [7, -1, 3]> (row)
    }""")
CLASSIFIER = parsed(
    """
    (string[n,1] colour) => (string[n] label, seq(map(string, float)) chances)
    <int64[2] shape = {-1, 2}> {
        hot = ai.onnx.ml.OneHotEncoder <cats_strings = ["red", "blue"]> (colour)
        features = Reshape(hot, shape)
        label, scores = ai.onnx.ml.LinearClassifier <
            classlabels_strings = ["warm", "cold"], coefficients = [2.0, -1.0, -1.0, 3.0],
            intercepts = [0.5, 0.0], post_transform = "SOFTMAX"> (features)
        chances = ai.onnx.ml.ZipMap <classlabels_strings = ["warm", "cold"]> (scores)
    }""",
    ml=3,
)
#: As TorchScript exports a loop over `unbind` that appends, some of the time too, and then joins.
APPENDING = parsed("""
    (float[n,3] x) => (float[3,n] stacked, float[?,3] joined, seq(float[?,3]) kept)
    <int64 one = {1}, float zero = {0}, bool yes = {1}> {
        rows = SplitToSequence <keepdims = 0> (x, one)
        count = SequenceLength(rows)
        none = SequenceEmpty()
        first = SequenceConstruct(x)
        all, kept = Loop(count, yes, none, first) <body = body
            (int64 i, bool go, seq(float[3]) a, seq(float[?,3]) b) => (on, a_next, b_next) {
            on = Identity(go)
            row = SequenceAt(rows, i)
            twice = Add(row, row)
            a_next = SequenceInsert(a, twice)
            total = ReduceSum <keepdims = 0> (row)
            positive = Greater(total, zero)
            b_next = If(positive) <
                then_branch = grow () => (seq(float[?,3]) more) {
                    axes = Constant <value_ints = [0]> ()
                    matrix = Unsqueeze(row, axes)
                    more = SequenceInsert(b, matrix)
                },
                else_branch = keep () => (seq(float[?,3]) same) { same = Identity(b) }>
        }>
        stacked = ConcatFromSequence <axis = 1, new_axis = 1> (all)
        joined = ConcatFromSequence <axis = 0> (kept)
    }""")
#: As PyTorch exports `x.repeat_interleave(counts, dim=0)`.
REPEATING = parsed("""
    (float[n,3] x, int64[n] counts) => (float[?,3] y)
    <int64[1] one = {1}, int64[1] three = {3}, int64[2] flat = {-1, 3}, bool yes = {1}> {
        length = Shape(counts)
        ones = ConstantOfShape <value = int64[1] {1}> (length)
        each = SplitToSequence(counts, ones)
        rows = SplitToSequence(x, ones)
        none = SequenceEmpty()
        parts = Loop(length, yes, none) <body = body
            (int64[1] i, bool go, seq(float[?,3]) old) => (on, new) {
            on = Identity(go)
            count = SequenceAt(each, i)
            row = SequenceAt(rows, i)
            shape = Concat <axis = 0> (one, count, three)
            wide = Expand(row, shape)
            part = Reshape(wide, flat)
            new = SequenceInsert(old, part)
        }>
        y = ConcatFromSequence <axis = 0> (parts)
    }""")
EDITING = parsed("""
    (seq(float[?]) s, float[n] x, int64[k] sizes, int64 at)
    => (seq(float[?]) edited, float[?] picked, seq(float[?]) negated, seq(float[?]) cut) {
        longer = SequenceInsert(s, x, at)
        edited = SequenceErase(longer)
        picked = SequenceAt(longer, at)
        negated = SequenceMap(longer) <body = body (float[?] a) => (float[?] b) { b = Neg(a) }>
        cut = SplitToSequence(x, sizes)
    }""")
#: The state is the last positive element so far, if any.
OPTIONALS = parsed("""
    (optional(float) start, float[n] x) => (optional(float) last, bool had)
    <float zero = {0}, bool yes = {1}> {
        had = OptionalHasElement(start)
        count = Size(x)
        last = Loop(count, yes, start) <body = body
            (int64 i, bool go, optional(float) old) => (bool on, optional(float) new) {
            on = Identity(go)
            element = Gather(x, i)
            positive = Greater(element, zero)
            new = If(positive) <
                then_branch = take () => (optional(float) some) { some = Optional(element) },
                else_branch = keep () => (optional(float) same) { same = Identity(old) }>
        }>
    }""")

_PARTS = [f32([1, 2]), f32([]), f32([3, 4, 5])]
#: By name: a model, and the feeds of several calls.
EXAMPLES = {
    "strings": (
        STRINGS,
        [{"s": texts([["oak", "new"], ["ash", "é"], ["", "newer"]])}, {"s": texts([["yew", "x"]])}],
    ),
    "numbers": (NUMBERS, [{"x": f32([2.5, np.nan, 0, -1, 9]), "k": i64([9, 2, -4, 10, 0])}]),
    "maps": (
        MAPS,
        [
            {"words": {"c": 1.0, "new": 2.0, "b": 3.0}, "slots": {3: 1.5, 0: 2.5, 9: 4.0}},
            {"words": {"a": 1.0}, "slots": {1: 2.0}},
        ],
    ),
    "classifier": (CLASSIFIER, [{"colour": texts([["red"], ["blue"], ["green"]])}]),
    "appending": (APPENDING, [{"x": floats(rows, 3)} for rows in (5, 1, 70)]),
    "repeating": (
        REPEATING,
        [{"x": floats(n, 3), "counts": np.arange(2, n + 2) % 4} for n in (4, 1, 200)],
    ),
    "editing": (
        EDITING,
        [
            {"s": s, "x": floats(4), "sizes": i64(sizes), "at": i64(at)}
            for s, sizes, at in [(_PARTS, [1, 0, 3], 1), (_PARTS, [4], -3), (_PARTS[:1], [2, 2], 1)]
        ],
    ),
    "optionals": (
        OPTIONALS,
        [{"start": start, "x": f32(x)} for start in (f32(7), None) for x in ([1, 2, -3], [-1])],
    ),
}
