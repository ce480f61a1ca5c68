"""Seeded mutations of a model file: of raw bytes, or of one field while the rest stays well-formed."""

import json
import math
import struct

import numpy as np
import safetensors
import safetensors.numpy

_INTEGERS = (0, 1, 2, 3, 4, 5, 8, -1, -2, -3, 31, 64, 255, 1000, 2**15, 2**20, 2**30, 2**31 - 1, -(2**31))
_64_BIT_INTEGERS = (2**31, 2**32, 2**40, 2**62, 2**63 - 1, -(2**63))
_FLOATS = (0.0, -1.0, 0.5, 3.0, 1e-30, 1e9, 3e38, math.inf, -math.inf, math.nan)


def _mutate_integer(random, old, allow_64_bits=True):
    if random.random() < 0.4:
        return old + random.choice((-2, -1, 1, 2))
    return random.choice(_64_BIT_INTEGERS if allow_64_bits and random.random() < 0.15 else _INTEGERS)


def mutate_bytes(random, content):
    """Return `content` with a few bytes, chosen by `random`, flipped, overwritten, inserted, deleted or truncated."""
    offset, length = random.randrange(len(content)), random.randint(1, 8)
    source_offset = random.randrange(len(content))
    replacement, end = random.choice(
        [
            (bytes([content[offset] ^ 1 << random.randrange(8)]), offset + 1),
            (random.randbytes(1), offset + 1),
            (random.randbytes(length), offset + length),
            (content[source_offset : source_offset + length], offset + length),
            (random.randbytes(length), offset),
            (b"", offset + length),
            (b"", len(content)),
        ]
    )
    return content[:offset] + replacement + content[end:]


def mutate_int32(random, content):
    """Mutate one small int32 in `content`, chosen by `random`.

    In a flatbuffer those are dimensions, indices, lengths and options.
    """
    numbers = np.frombuffer(content, "<i4", len(content) // 4)
    small_indices = np.flatnonzero((numbers > -8) & (numbers < 256))
    if not small_indices.size:
        return mutate_bytes(random, content) if content else content
    offset = 4 * int(random.choice(small_indices))
    if random.random() < 0.2:  # an operator's code, a type or a flag
        offset += random.choice((0, 3))
        return content[:offset] + bytes([random.randrange(random.choice((4, 24, 210)))]) + content[offset + 1 :]
    return (
        content[:offset]
        + struct.pack("<i", _mutate_integer(random, int(numbers[offset // 4]), allow_64_bits=False))
        + content[offset + 4 :]
    )


def _iterate_protobuf_fields(message):
    """Yield each (message, field, index or None, value) within `message`, recursively."""
    for field, value in message.ListFields():
        for index, item in enumerate(value) if field.is_repeated else [(None, value)]:
            yield message, field, index, item
            if field.message_type and not field.message_type.GetOptions().map_entry:
                yield from _iterate_protobuf_fields(item)


def _mutate_value(random, old, donors):
    if isinstance(old, bool):
        return not old
    if isinstance(old, int | float):
        return _mutate_integer(random, old) if isinstance(old, int) else random.choice(_FLOATS)
    if isinstance(old, bytes) and len(old) >= 8 and len(old) % 8 == 0 and random.random() < 0.8:
        offset = 8 * random.randrange(len(old) // 8)
        new = _mutate_integer(random, struct.unpack_from("<q", old, offset)[0]) % 2**64
        return old[:offset] + new.to_bytes(8, "little") + old[offset + 8 :]
    if isinstance(old, bytes) and len(old) >= 4 and len(old) % 4 == 0 and random.random() < 0.7:
        return mutate_int32(random, old)
    return random.choice([old[:0], *(donor for donor in donors if type(donor) is type(old))])


def mutate_protobuf_field(random, message, op_types=()):
    """Mutate one field of `message`, chosen by `random`, in place. A mutated ``op_type`` is drawn from `op_types`."""
    if not (candidates := list(_iterate_protobuf_fields(message))):
        return
    weights = [6 if isinstance(item, int | float | bytes) else 1 for *_, item in candidates]
    ((parent, field, index, item),) = random.choices(candidates, weights)
    values = getattr(parent, field.name)
    if field.message_type or random.random() < 0.15:
        if index is None or (field.message_type and field.message_type.GetOptions().map_entry):
            parent.ClearField(field.name)
        elif random.random() < 0.5:
            del values[index]
        else:
            values.append(item)
        return
    donors = op_types if field.name == "op_type" and op_types else [donor for *_, donor in candidates]
    new = _mutate_value(random, item, donors)
    try:
        setattr(parent, field.name, new) if index is None else values.__setitem__(index, new)
    except ValueError:  # the value is out of the field's range
        parent.ClearField(field.name)


def _iterate_json_items(node):
    for key, item in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield node, key, item
        yield from _iterate_json_items(item)


def mutate_kiln_field(random, content):
    tensors = safetensors.numpy.load(content)
    tensors.pop("checksum", None)  # version 1 has none, so the mutation reaches the reader
    description = json.loads(tensors["model.json"].tobytes())
    if not (candidates := list(_iterate_json_items(description))):
        return content
    ((parent, key, item),) = random.choices(candidates, [5 if type(item) is int else 1 for *_, item in candidates])
    donors, choice = [donor for *_, donor in candidates], random.random()
    if choice < 0.08:
        del parent[key]
    elif choice < 0.16 and isinstance(parent, list):
        parent.insert(key, item)
    elif choice < 0.25 or not isinstance(item, int | float | str):
        parent[key] = json.loads(json.dumps(random.choice(donors)))
    else:
        parent[key] = _mutate_value(random, item, donors)
    tensors["model.json"] = np.frombuffer(json.dumps(description).encode(), np.uint8)
    return safetensors.numpy.save(tensors, {"graphkiln_format": "1"})
