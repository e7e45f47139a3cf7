"""Translates a kernel's PTX, with all that it calls, into C for `machine.h`."""

import re
from typing import NamedTuple

from .instructions import Instruction

NAME = r"[\w$%]+"
FUNCTION = re.compile(
    rf"\.(entry|func)\s*(?:\(([^)]*)\))?\s*({NAME})\s*(?:\(([^)]*)\))?([^{{;]*)([{{;])"
)
VARIABLE = re.compile(
    rf"\.(global|const|shared|local|param)\s+(?:\.align\s+(\d+)\s+)?\.[a-z](\d+)\s+({NAME})"
    r"(?:\[(\d*)\])?(?:\s*=\s*\{?([^;}]*)\}?)?"
)
#: A scope's start or end, a label, or a statement.
PIECE = re.compile(rf"\s*(?:([{{}}])|({NAME}):|([^;]+);)")
SPECIAL = {
    f"%{name}.{axis}": f"{name}[{number}]"
    for name in ("tid", "ntid", "ctaid", "nctaid")
    for number, axis in enumerate("xyz")
} | {"%laneid": "laneid", "%dynamic_smem_size": "dynamic_smem_size", "WARP_SZ": "32", "_": "sink"}


class Variable(NamedTuple):
    space: str
    name: str
    alignment: int
    bits: int
    #: 0 for shared memory whose size the launch gives.
    count: int
    values: str | None

    @staticmethod
    def all_in(text):
        for space, alignment, bits, name, count, values in map(
            re.Match.groups, VARIABLE.finditer(text or "")
        ):
            length = 1 if count is None else int(count or 0)
            yield Variable(space, name, int(alignment or int(bits) // 8), int(bits), length, values)

    @property
    def size(self):
        return self.bits // 8 * self.count

    @property
    def declaration(self):
        aligned = f"__attribute__((aligned({self.alignment})))"
        return f"u{self.bits} {identifier(self.name)}[{self.count}] {aligned};"


class Function(NamedTuple):
    is_entry: bool
    #: Its results come first.
    parameters: list[Variable]
    directives: str
    body: str


def identifier(name):
    return "v_" + name.replace("%", "P").replace("$", "D")


def _split(text):
    """The functions by name, and the text outside them."""
    functions, outside, position = {}, "", 0
    while found := FUNCTION.search(text, position):
        kind, results, name, parameters, directives, opening = found.groups()
        outside, position, depth = outside + text[position : found.start()], found.end(), 1
        if opening == "{":
            for brace in re.compile("[{}]").finditer(text, position):
                if not (depth := depth + (1 if brace[0] == "{" else -1)):
                    break
            variables = [*Variable.all_in(results), *Variable.all_in(parameters)]
            body, position = text[position : brace.start()], brace.end()
            functions[name] = Function(kind == "entry", variables, directives, body)
    return functions, outside + text[position:]


class Translation:
    """Its `source` exports `entry`, which takes the addresses of the parameters, and `globals`."""

    def __init__(self, ptx):
        functions, outside = _split(re.sub(r"//.*|^\s*\.(loc|file)\b.*", "", ptx, flags=re.M))
        reached = [name for name, function in functions.items() if function.is_entry]
        [entry] = map(functions.get, reached)
        for name in reached:
            called = dict.fromkeys(re.findall(NAME, functions[name].body))
            reached += (x for x in called if x in functions and x not in reached)
        bodies = "".join(functions[name].body for name in reached)
        used = set(re.findall(NAME, bodies))
        variables = {x.name: x for x in Variable.all_in(outside + bodies) if x.name in used}
        self.parameter_sizes = [parameter.size for parameter in entry.parameters]
        bound = re.search(r"\.maxntid\s+(\d+)", entry.directives)
        self.most_threads = bound and int(bound[1])
        #: By name, C for the address of each variable. Any other name is a register's or a label's.
        self._addresses = {}
        self._lay_out_shared([x for x in variables.values() if x.space == "shared"])
        lasting = [x for x in variables.values() if x.space in ("global", "const")]
        self._addresses |= {x.name: f"(u64)globals.{identifier(x.name)}" for x in lasting}
        values = (
            f"{{{re.sub(r'(?i)0[fd](?=[0-9A-F]{8})', '0x', x.values or '0')}}}" for x in lasting
        )
        arguments = ", ".join(f"parameters[{i}]" for i in range(len(entry.parameters)))
        self.source = "\n".join(
            [
                '#include "machine.h"',
                f"struct {{ {' '.join(x.declaration for x in lasting)} u8 end; }}",
                f"globals = {{ {', '.join(values)} }}; u64 globals_size = sizeof globals;",
                *(f"{_signature(name, functions[name])};" for name in reached),
                *(self._definition(name, functions[name]) for name in reached),
                f"void entry(u8 **parameters) {{ {identifier(reached[0])}({arguments}); }}",
            ]
        )

    def _lay_out_shared(self, variables):
        """What the launch sizes comes last."""
        self.static_shared_bytes = 0
        for variable in sorted(variables, key=lambda variable: not variable.count):
            self.static_shared_bytes += -self.static_shared_bytes % variable.alignment
            self._addresses[variable.name] = f"(u64){self.static_shared_bytes}"
            self.static_shared_bytes += variable.size

    def _definition(self, name, function):
        self._addresses |= {x.name: f"(u64){identifier(x.name)}" for x in function.parameters}
        lines = [f"{_signature(name, function)} {{ u64 sink, carry;"]
        for brace, label, statement in PIECE.findall(function.body):
            lines.append(brace or (f"{identifier(label)}:;" if label else self._c(statement)))
        return "\n".join([*lines, "}"])

    def _c(self, statement):
        if statement.startswith(".reg"):
            names = re.findall(rf"({NAME})(?:<(\d+)>)?", re.sub(r"\.\w+", "", statement))
            each = (f"{x}{i}" for x, count in names for i in (range(int(count)) if count else [""]))
            return f"u64 {', '.join(map(identifier, each))};"
        if statement.startswith("."):
            own = [x for x in Variable.all_in(statement) if x.space in ("local", "param")]
            self._addresses |= {x.name: f"(u64){identifier(x.name)}" for x in own}
            return " ".join(variable.declaration for variable in own)
        guard, opcode, rest = re.fullmatch(r"(?:@(\S+)\s+)?(\S+)(.*)", statement, re.S).groups()
        operands = re.findall(r"\{[^}]*\}|\([^)]*\)|[^,\s][^,]*", rest)
        code = Instruction(opcode, list(map(self._operand, operands))).code()
        return f"if ({self._operand(guard)}) {{ {code} }}" if guard else f"{{ {code} }}"

    def _operand(self, text):
        text = text.strip()
        if text[0] in "{(" or "|" in text:
            return list(map(self._operand, re.findall(r"[^,|\s{}()]+", text)))
        if text[0] == "[":
            return f"({' + '.join(map(self._operand, text[1:-1].split('+')))})"
        if text[0] in "!-":
            return f"({text[0]}{self._operand(text[1:])})"
        if text[0].isdigit():
            return re.sub(r"(?i)^0[fd]", "0x", text).removesuffix("U") + "ull"
        return SPECIAL.get(text) or self._addresses.get(text) or identifier(text)


def _signature(name, function):
    parameters = ", ".join(f"u8 *{identifier(x.name)}" for x in function.parameters)
    return f"static void {identifier(name)}({parameters or 'void'})"
