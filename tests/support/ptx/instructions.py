"""The C statement for each instruction of PTX. An approximate function is computed exactly."""

import re

ROUNDINGS = {"rz": "FE_TOWARDZERO", "rm": "FE_DOWNWARD", "rp": "FE_UPWARD"}
TO_WHOLE = {"rni": "nearbyint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
RELATIONS |= {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}
LOGIC = {"and": "&", "or": "|", "xor": "^"}
#: `a`, `b` and `c` are the operands. For floats, `F` is the suffix of C's functions.
FLOATS = {
    "add": "a + b",
    "sub": "a - b",
    "mul": "a * b",
    "div": "a / b",
    "neg": "-a",
    "rcp": "1 / a",
    "fma": "fmaF(a, b, c)",
    "mad": "fmaF(a, b, c)",
    "copysign": "copysignF(b, a)",
    "abs": "fabsF(a)",
    "min": "fminF(a, b)",
    "max": "fmaxF(a, b)",
    "rsqrt": "1 / sqrtF(a)",
    "ex2": "exp2F(a)",
    "lg2": "log2F(a)",
    **{name: f"{name}F(a)" for name in ("sqrt", "sin", "cos", "tanh")},
}
#: `N` is the number of bits. Dividing by 0 gives all ones, and does not trap.
INTEGERS = {
    "add": "a + b",
    "sub": "a - b",
    "neg": "-a",
    "not": "~a",
    "cnot": "!a",
    **{name: f"a {operator} b" for name, operator in LOGIC.items()},
    "abs": "a < 0 ? -a : a",
    "min": "a < b ? a : b",
    "max": "a > b ? a : b",
    "div": "b ? (s128)a / b : -1",
    "rem": "b ? (s128)a % b : -1",
    "brev": "reverse(a, N)",
    "popc": "__builtin_popcountll(a)",
    "clz": "a ? __builtin_clzll(a) - (64 - N) : N",
}
ATOMICS = {"exch": "b", "cas": "a == b ? c : a", "inc": "a >= b ? 0 : a + 1"}
ATOMICS |= {"dec": "!a || a > b ? b : a - 1"}
TESTS = {"finite": "isfinite", "infinite": "isinf", "number": "!isnan", "notanumber": "isnan"}


def bits_of(kind):
    return int(kind[1:])


def value(kind, bits):
    """An operand as a number of a type."""
    return f"AS({kind}, {bits})" if kind[0] == "f" else f"({kind})({bits})"


def stored(kind, number):
    """The inverse of `value`."""
    return f"BITS({kind}, u{kind[1:]}, {number})" if kind[0] == "f" else f"({kind})({number})"


class Instruction:
    """An operand is C for its bits; a list of those, for a vector or a pair; or for `[x]`, of x."""

    def __init__(self, opcode, operands):
        self.name, *parts = opcode.split(".")
        self.opcode, self.operands, self.flags = opcode, operands, set(parts)
        kinds = (part for part in parts if re.fullmatch(r"[busf](8|16|32|64)|pred", part))
        self.kinds = [kind.replace("pred", "u8").replace("b", "u") for kind in kinds]
        self.kind = self.kinds[-1] if self.kinds else ""

    def code(self):
        is_known = not any("bf16" in flag or "x2" in flag for flag in self.flags)
        if is_known and (method := getattr(self, f"_{self.name}", None)):
            return method(*self.operands)
        if is_known and (formula := self._formula()):
            target, *sources = self.operands
            return self._computed(target, formula, sources)
        raise NotImplementedError(f"the instruction {self.opcode}")

    def _flag(self, names):
        return next((name for name in names if name in self.flags), None)

    def _formula(self):
        if self.kind[:1] == "f":
            formula = FLOATS.get(self.name, "").replace("F", "f" * (self.kind == "f32"))
            return f"isnan(a + b) ? a + b : {formula}" if "NaN" in self.flags else formula
        if self.name == "not" and "pred" in self.flags:
            return "!a"
        return INTEGERS.get(self.name, "").replace("N", self.kind[1:])

    def _read(self, kind, operand):
        flushes = "ftz" in self.flags and kind == "f32"
        return f"flushed({value(kind, operand)})" if flushes else value(kind, operand)

    def _computed(self, target, formula, sources, result=None):
        result = result or self.kind
        lines = [
            f"{self.kind} {name} = {self._read(self.kind, source)};"
            for name, source in zip("abc", sources, strict=False)
        ]
        if mode := self._flag(ROUNDINGS):
            lines += [f"fesetround({ROUNDINGS[mode]});"]
        lines += [f"volatile {result} d = {formula};", *["fesetround(FE_TONEAREST);"] * bool(mode)]
        if "sat" in self.flags:
            assert result[0] == "f", self.opcode
            lines += ["d = d > 1 ? 1 : d > 0 ? d : 0;"]
        final = "flushed(d)" if "ftz" in self.flags and result == "f32" else "d"
        return " ".join([*lines, f"{target} = {stored(result, final)};"])

    def _with_carry(self, target, a, operator, b):
        unsigned, bits = f"(u128)(u{self.kind[1:]})", bits_of(self.kind)
        carry = "carry" if self.name.endswith("c") else "0"
        total = f"u128 d = {unsigned}({a}) {operator} {unsigned}({b}) {operator} {carry};"
        return f"{total} {target} = d;" + f" carry = d >> {bits} & 1;" * ("cc" in self.flags)

    def _add(self, target, a, b):
        if self.kind[0] == "f":
            return self._computed(target, self._formula(), (a, b))
        return self._with_carry(target, a, "+" if self.name.startswith("add") else "-", b)

    _sub = _addc = _subc = _add

    def _mul(self, target, a, b, c="0"):
        if self.kind[0] == "f":
            return self._computed(target, self._formula(), (a, b, c))
        product = f"({self.kind[0]}128){value(self.kind, a)} * {value(self.kind, b)}"
        if "wide" in self.flags:
            return f"{target} = {product} + {c};"
        shift = bits_of(self.kind) * ("hi" in self.flags)
        return self._with_carry(target, f"{product} >> {shift}", "+", c)

    _mad = _madc = _mul

    def _shl(self, target, a, count):
        return f"{target} = (u32){count} < {bits_of(self.kind)} ? (u64){a} << (u32){count} : 0;"

    def _shr(self, target, a, count):
        wide = f"({self.kind[0]}128){value(self.kind, a)}"
        return f"{target} = {wide} >> ((u32){count} < 64 ? (u32){count} : 64);"

    def _shf(self, target, low, high, count):
        count = (
            f"((u32){count} < 32 ? {count} : 32)" if "clamp" in self.flags else f"({count} & 31)"
        )
        shift = f"<< {count} >> 32" if "l" in self.flags else f">> {count}"
        return f"{target} = ((u64){high} << 32 | (u32){low}) {shift};"

    def _bfe(self, target, a, start, length):
        kind = self.kind
        return f"{target} = extract({a}, {start}, {length}, {kind[1:]}, {int(kind[0] == 's')});"

    def _bfi(self, target, *given):
        return f"{target} = insert({', '.join(given)}, {self.kind[1:]});"

    def _prmt(self, target, *given):
        assert self.flags == {"b32"}, self.opcode
        return f"{target} = permute({', '.join(given)});"

    def _mov(self, target, source):
        if not isinstance(parts := target if isinstance(target, list) else source, list):
            return f"{target} = {f'!!({source})' if 'pred' in self.flags else source};"
        width = bits_of(self.kind) // len(parts)
        if parts is source:
            shifted = (f"(u64)(u{width}){part} << {i * width}" for i, part in enumerate(parts))
            return f"{target} = {' | '.join(shifted)};"
        unpacked = (f"{part} = d >> {i * width};" for i, part in enumerate(parts))
        return f"u64 d = {source}; {' '.join(unpacked)}"

    def _selp(self, target, a, b, flag):
        return f"{target} = {flag} ? {a} : {b};"

    def _comparison(self, a, b):
        a, b = (self._read(self.kind, x) for x in (a, b))
        unordered = f"isunordered((f64){a}, (f64){b})"
        if special := self._flag(["nan", "num"]):
            return "!" * (special == "num") + unordered
        if name := self._flag(RELATIONS):
            return f"({a} {RELATIONS[name]} {b} && !{unordered})"
        name = self._flag([f"{name}u" for name in RELATIONS])
        return f"({a} {RELATIONS[name[:-1]]} {b} || {unordered})"

    def _setp(self, target, a, b, other=None):
        rest = f" {LOGIC[self._flag(LOGIC)]} {other}" if other else ""
        targets = target if isinstance(target, list) else [target]
        results = (f"{x} = {'!' * i}d{rest};" for i, x in enumerate(targets))
        return f"int d = {self._comparison(a, b)}; {' '.join(results)}"

    def _set(self, target, a, b):
        true = stored(self.kinds[0], "1" if self.kinds[0][0] == "f" else "-1")
        return f"{target} = {self._comparison(a, b)} ? {true} : 0;"

    def _testp(self, target, a):
        return f"{target} = !!({TESTS[self._flag(TESTS)]}({value(self.kind, a)}));"

    def _cvt(self, target, source):
        result, kind = self.kinds
        whole = f"{TO_WHOLE[mode]}(a)" if (mode := self._flag(TO_WHOLE)) else "a"
        if kind[0] == "f" and result[0] != "f":
            is_wide = int("64" in (kind[1:], result[1:]))
            whole = f"to_integer({whole}, {result[1:]}, {int(result[0] == 's')}, {is_wide})"
        return self._computed(target, whole, [source], result)

    def _cvta(self, target, source):
        sign = "-" if "to" in self.flags else "+"
        return (
            f"{target} = {source}" + f" {sign} (u64)shared_memory" * ("shared" in self.flags) + ";"
        )

    def _pointer(self, address, count=1):
        """C for the bits of the elements there."""
        word = self.kind.replace("f", "u")
        if self._flag(["param", "local", "const"]):
            return f"{word} *at = ({word} *)({address});"
        space = (self._flag(["global", "shared"]) or "generic").upper()
        return f"{word} *at = reach({space}, {address}, {count} * sizeof *at);"

    def _ld(self, target, address):
        targets = target if isinstance(target, list) else [target]
        loads = (f"{x} = at[{i}];" for i, x in enumerate(targets))
        return " ".join([self._pointer(address, len(targets)), *loads])

    _ldu = _ld

    def _st(self, address, source):
        sources = source if isinstance(source, list) else [source]
        stores = (f"at[{i}] = {x};" for i, x in enumerate(sources))
        return " ".join([self._pointer(address, len(sources)), *stores])

    def _atom(self, target, address, *sources):
        table = FLOATS if self.kind[0] == "f" else INTEGERS | ATOMICS
        update = self._computed("*at", table[self._flag(table)], ["old", *sources])
        return f"{self._pointer(address)} u64 old = *at; {update} {target} = old;"

    def _red(self, *operands):
        return self._atom("sink", *operands)

    def _bar(self, *operands):
        if "warp" in self.flags:
            return f"ballot({operands[0]}, 0);"
        assert len(operands) == (3 if "red" in self.flags else 1), "only a whole block can wait"
        if "red" not in self.flags:
            return "barrier(0);"
        results = {"popc": "(u32)d", "or": "!!(u32)d", "and": "(u32)d == d >> 32"}
        return f"u64 d = barrier({operands[2]}); {operands[0]} = {results[self._flag(results)]};"

    _barrier = _bar

    def _shfl(self, target, a, lane, bounds, mask):
        result, is_valid = target if isinstance(target, list) else (target, "sink")
        mode = self._flag(["idx", "up", "down", "bfly"]).upper()
        call = f"shuffle({mode}, {mask}, {a}, {lane}, {bounds})"
        return f"u64 d = {call}; {result} = (u32)d; {is_valid} = d >> 32;"

    def _vote(self, target, flag, mask):
        votes = f"ballot({mask}, {flag})"
        results = {"ballot": votes, "any": f"!!{votes}", "all": f"!ballot({mask}, !{flag})"}
        return f"{target} = {results[self._flag(results)]};"

    def _bra(self, label):
        return f"goto {label};"

    def _call(self, *operands):
        """Its results and arguments are lists of the parameters' addresses."""
        [function] = (x for x in operands if not isinstance(x, list))
        addresses = (f"(u8 *){x}" for part in operands if isinstance(part, list) for x in part)
        return f"{function}({', '.join(addresses)});"

    def _ret(self):
        return "return;"

    def _exit(self):
        return "leave();"

    def _trap(self):
        return "trap();"

    def _membar(self):
        return ""

    _fence = _membar
