"""Guesses arguments for a name, as source text over the values in `values`."""

import inspect
import re

import torch

from . import names

#: Tried in this order, after the guesses that come from a schema or from parameters' names.
POOL = [
    *("", "3", "vector", "matrix", "tensor", "square", "[1.0, 2.0]", "[tensor, tensor]", "(3, 3)"),
    *("'cuda'", "True", "'float32'", "nothing", "None", "0", "0.5", "[vector, vector]"),
    *("3, 3", "0.5, 0.5", "3, 0.5", "vector, vector", "matrix, matrix", "vector, 1"),
    *("[1.0, 2.0], [1.0, 2.0]", "tensor, tensor", "square, square", "tensor, 0", "tensor, nothing"),
    *("nothing, (3,)", "3, 3, 3", "0.5, 0.5, 0.5", "vector, vector, vector", "0, 0, 0, 0"),
    *("4", "torch.int32", "torch.float32", "torch.float32, torch.float32", "'cuda', torch.half"),
    *("module", "'text', vector", "tensor, 'text'", "'i->i', vector", "'i->i', tensor", "(3,), 1"),
    *("(3,), (1,)", "3, [0.5, 0.5]", "True, 1, 1", "tensor, int"),
    *("[[0]]", "(matrix[:1], [0]), (3, 3)", "60, 0.5", "0.5, 'fir'", "8, 0, 0, 0, 0"),
]
#: For a required parameter, by its name.
BY_NAME = {
    r"device|device_?[iI]d|device_index|dev|peer_?[dD]evice": "INDEX",
    r"device_type|device_name": "'cuda'",
    r"stream|stream_ptr|flags?|priority|src|dst|\w*rank|axis|dim": "0",
    r"new_state": "rng_state",
    r"new_states": "[rng_state] * 4",
    r"shape|mesh_shape|dimensions": "(1,)",
    r"dtype": "'float32'",
    r"f|fn|func|function|callback|hook": "nothing",
    r"msg|message|name|\w*path|filename": "'text'",
    r"enabled?|value|val|mode": "True",
    r"fraction|p": "0.5",
    r"\w*tensor_list|tensors|inputs": "[tensor]",
    r"\w*tensor|input|output": "tensor",
    r"\w*object_\w*list": "[1]",
    r"group": "torch.distributed.group.WORLD",
}
#: For a required argument of an operator, by its name.
BY_SCHEMA_NAME = {
    r"low|dense_dim": "0",
    r"physical_layout": "[0]",
    r"c(row|col|ompressed)_indices": "offsets",
    r"(row|col|plain)_indices": "indices",
    r"indices": "pairs",
    r"values": "tensor",
    r"sparse_dim": "2",
}
#: Otherwise by its type. Each column is one guess.
BY_TYPE = {
    "Tensor": ("tensor", "square", "scalar"),
    "List[Tensor]": ("[tensor]", "[square]", "[tensor]"),
    "List[int]": ("[3]", "[3, 3]", "[1]"),
    "List[t]": ("[1.0]", "tensor", "[1]"),
    "int": ("3", "1", "0"),
    "number": ("3", "1", "1"),
    "float": ("0.5",) * 3,
    "complex": ("1j",) * 3,
    "bool": ("False",) * 3,
    "str": ("'text'",) * 3,
    "ScalarType": ("torch.float32", "torch.int64", "torch.int64"),
}
#: The ways to say where a result goes.
PLACES = ("", "device='cuda'", "device=NAMED", "pin_memory=True")


def schemas_of(value):
    """The schemas behind an operator or one of torch's built-in functions."""
    if isinstance(value, torch.FunctionSchema):
        return [value]
    owner = getattr(value, "__objclass__", value)
    built_in = inspect.isbuiltin(value) or inspect.ismethoddescriptor(value)
    if built_in and (getattr(owner, "__module__", "") or "").startswith("torch"):
        return names.schemas(f"aten::{value.__name__}")
    return []


def parameters(value):
    """Maps each parameter to whether it is required. It is None if there is no signature."""
    try:
        listed = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return _documented_parameters(value)
    return {
        each.name: each.default is each.empty and "VAR" not in each.kind.name
        for each in listed
        if each.name != "self"
    }


def _documented_parameters(value):
    """Cython puts the signature, with C's types, on the docstring's first line."""
    if match := re.match(r"[\w.]+\((.*)\)", str(value.__doc__)):
        listed = re.findall(r"(\w+)(?:: [^,=]+)?( ?=[^,]*)?(?:,|$)", match[1])
        return {name: not default for name, default in listed if name != "self"}
    return None


def required(value):
    return [name for name, needed in (parameters(value) or {}).items() if needed]


def places(name, value):
    """Those of `PLACES` that this name may accept."""
    if name.startswith("cupy") or isinstance(value, names.Property):
        return [""]
    if isinstance(value, torch.FunctionSchema):
        words = [each.name for each in value.arguments if "int" not in str(each.type)]
    else:
        words = f"{schemas_of(value)} {parameters(value) or value.__doc__}"
        words += " device" * (inspect.isclass(value) and not required(value))
    return [place for place in PLACES if not place or place.partition("=")[0] in words]


def calls(value, place):
    """The guesses, each as the text that follows the name."""
    if isinstance(value, names.Property):
        return [""]
    found = [
        _from_schema(schema, column, place)
        for schema in schemas_of(value)
        for column in range(3)
        if schema is value or names.takes_a_place(schema)
    ]
    if not isinstance(value, torch.FunctionSchema):
        needed = [name for name in required(value) if not (place and name == "device")]
        for other in ("3", "0.5", "vector", "matrix", "[1.0, 2.0]", "tensor"):
            found.append([_by_name(name) or other for name in needed])
            found.append([f"{name}={_by_name(name) or other}" for name in needed])
        found += [[guess] for guess in POOL]
    return list(dict.fromkeys(f"({', '.join(filter(None, [*each, place]))})" for each in found))


def _by_name(name, table=BY_NAME):
    return next((text for pattern, text in table.items() if re.fullmatch(pattern, name)), None)


def _from_schema(schema, column, place):
    found, by_keyword = [], False
    for argument in schema.arguments:
        if argument.name == place.partition("=")[0]:
            by_keyword = True
        elif argument.name == "layout" and "sparse" in schema.name:
            layout = re.search(r"coo|[cb]s[rc]|$", schema.name)[0] or "csr"
            found.append(f"layout=torch.sparse_{layout}")
        elif argument.name == "dtype" and "quantized" in schema.name:
            found.append("dtype=torch.qint8")
        elif not argument.has_default_value():
            kind = str(argument.real_type)
            text = "'cuda'" if kind == "Device" else BY_TYPE.get(kind, ("None",) * 3)[column]
            text = _by_name(argument.name, BY_SCHEMA_NAME) or text
            found.append(f"{argument.name}={text}" if by_keyword or argument.kwarg_only else text)
    return found
