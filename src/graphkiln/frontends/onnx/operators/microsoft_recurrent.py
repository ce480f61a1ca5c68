"""The recurrent and gating operators of the com.microsoft domain, which hybrid language models use."""

from collections.abc import Callable, Sequence

from graphkiln.errors import GraphkilnError, ShapeError
from graphkiln.frontends.common.operands import parse_enum
from graphkiln.frontends.onnx.registry import MICROSOFT, Node, operator, require_default
from graphkiln.ir import Dim, ShapeGuards, Value, constant, dims
from graphkiln.ir.movement import ensure_shape
from graphkiln.ops.activations import Silu
from graphkiln.ops.arithmetic import cast, softplus, upcast
from graphkiln.ops.control import LoopBodyResults, trace_loop
from graphkiln.ops.creation import full
from graphkiln.ops.indexing import gather
from graphkiln.ops.linear import conv_with_window
from graphkiln.ops.normalization import RmsNorm
from graphkiln.ops.pooling import Window
from graphkiln.ops.reductions import reduce
from graphkiln.ops.views import concat, move_axis, narrow, repeat, reshape, unsqueeze

_SILU: dict[str, Callable[[Value], Value]] = {"silu": Silu(), "swish": Silu()}
#: For each `update_rule`, whether the state decays and whether the update is a delta.
_UPDATE_RULES = {"linear": (False, False), "gated": (True, False), "delta": (False, True), "gated_delta": (True, True)}


@operator("CausalConvWithState", domain=MICROSOFT)
def causal_conv_with_state(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    past: Value | None = None,
    *,
    activation: str = "none",
    channels_last: int = 0,
    dilation: int = 1,
    input_channel_offset: int = 0,
    input_channels: int = 0,
    ndim: int = 1,
    state_channels_last: int = -1,
    state_length: int = 0,
    state_update_capacity: int = 0,
    state_window: int = 0,
    node: Node,
) -> tuple[Value, Value]:
    """Return the depthwise convolution of `past` followed by `x` with `weight` and `bias`, and the next `past`.

    The keyword parameters are the attributes of `node`.
    """
    require_default(0, input_channel_offset=input_channel_offset, input_channels=input_channels)
    require_default(0, state_length=state_length, state_update_capacity=state_update_capacity)
    require_default(0, state_window=state_window)
    require_default(1, ndim=ndim)
    require_default(-1, state_channels_last=state_channels_last)
    channel_count, _, tap_count = weight.shape

    def move_channels_first(tensor: Value) -> Value:
        return move_axis(reshape(tensor, (*tensor.shape[:2], channel_count)), 1, 2) if channels_last else tensor

    def restore_layout(tensor: Value) -> Value:
        return reshape(move_axis(tensor, 2, 1), (batch, tensor.shape[2], *x.shape[2:])) if channels_last else tensor

    sequence = move_channels_first(x)
    batch, _, length = sequence.shape
    state_shape = (batch, channel_count, (tap_count - 1) * dilation)
    past = full(state_shape, 0, x.dtype) if past is None else ensure_shape(move_channels_first(past), state_shape)
    extended = concat([past, sequence], 2)
    window = Window((tap_count,), (1,), (dilation,), (0,), (0,))
    result = conv_with_window(extended, weight, bias, window, int(channel_count), node.guards)
    result = parse_enum("activation", activation, {"none": lambda x: x, **_SILU})(result)
    return restore_layout(result), restore_layout(narrow(extended, 2, length, state_shape[2]))


@operator("LinearAttention", domain=MICROSOFT)
def linear_attention(
    query: Value,
    key: Value,
    value: Value,
    past: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    state_window: int = 0,
    update_rule: str = "gated_delta",
) -> tuple[Value, Value]:
    """Import LinearAttention, where `query` reads a state that accumulates the outer products of `key` and `value`.

    `past` is the initial state, and `update_rule` selects whether `decay` and `beta` apply to each token's update. The
    state is ``(batch, heads, key_size, value_size)``.
    """
    require_default(0, state_window=state_window)
    has_decay, is_delta = parse_enum("update_rule", update_rule, _UPDATE_RULES)
    if (has_decay and decay is None) or (is_delta and beta is None):
        raise GraphkilnError(f"update_rule={update_rule!r} requires {'decay' if decay is None else 'beta'}")
    batch, length, _ = query.shape
    key_size, value_size = query.shape[2] // q_num_heads, value.shape[2] // kv_num_heads

    def split_heads(x: Value, head_count: Dim, repeated_count: int) -> Value:
        """Split `x` into `head_count` heads, and repeat them to ``(batch, length, repeated_count, head_size)``."""
        heads = reshape(ensure_shape(upcast(x), (batch, length, x.shape[2])), (batch, length, head_count, -1))
        repeated = repeat(heads, 2, repeated_count // head_count)
        return ensure_shape(repeated, (batch, length, repeated_count, heads.shape[3]))

    output_head_count = max(q_num_heads, kv_num_heads)
    queries = split_heads(query, q_num_heads, output_head_count)
    queries = reshape(queries, (batch, length, kv_num_heads, output_head_count // kv_num_heads, key_size, 1))
    keys = unsqueeze(split_heads(key, key.shape[2] // key_size, kv_num_heads), [4])
    values = unsqueeze(split_heads(value, kv_num_heads, kv_num_heads), [3])
    factors = unsqueeze(split_heads(decay, kv_num_heads, kv_num_heads), [4]) if decay and has_decay else None
    rates = unsqueeze(split_heads(beta, beta.shape[2], kv_num_heads), [4]) if beta and is_delta else None

    def add_token(guards: ShapeGuards, index: Value, states: Sequence[Value]) -> LoopBodyResults:
        (state,), token_key, update = states, gather(keys, [index], 1), gather(values, [index], 1)
        if factors is not None:
            state *= gather(factors.apply("exp"), [index], 1)
        if rates is not None:
            update = (update - reduce(state * token_key, "add", [2])) * gather(rates, [index], 1)
        state += token_key * update
        return True, [state], [reduce(unsqueeze(state, [2]) * gather(queries, [index], 1), "add", [3], keepdims=False)]

    state_shape = (batch, kv_num_heads, key_size, value_size)
    initial = full(state_shape, 0, queries.dtype) if past is None else ensure_shape(upcast(past), state_shape)
    present, outputs = trace_loop(length, True, [initial], add_token)
    outputs *= scale or 1 / constant(key_size, outputs.dtype).apply("sqrt")
    result = reshape(move_axis(outputs, 0, 1), (batch, length, dims.product(outputs.shape[2:])))
    return cast(result, query.dtype), cast(present, query.dtype if past is None else past.dtype)


@operator("LinearAttentionGate", domain=MICROSOFT)
def linear_attention_gate(
    a: Value, dt_bias: Value, decay_scale: Value, b: Value | None = None
) -> tuple[Value, Value | None]:
    return cast(softplus(upcast(a) + dt_bias) * decay_scale, a.dtype), None if b is None else b.apply("sigmoid")


@operator("GatedRMSNorm", domain=MICROSOFT)
def gated_rms_norm(x: Value, scale: Value, gate: Value, *, activation: str = "silu", epsilon: float = 1e-5) -> Value:
    """Apply RMS normalization with `scale` and `epsilon` to `x`, and multiply by the `activation` of `gate`.

    Each group of ``scale.size`` consecutive elements is normalized separately.
    """
    if scale.rank != 1:
        raise ShapeError(f"scale must have rank 1, got {scale}")
    groups = reshape(upcast(x), (*x.shape[:-1], x.shape[-1] // scale.size, scale.size))
    normalized = reshape(RmsNorm((x.rank,), epsilon)(groups) * upcast(scale), x.shape)
    apply_activation = parse_enum("activation", activation, {"sigmoid": lambda x: x.apply("sigmoid"), **_SILU})
    return cast(normalized * apply_activation(upcast(gate)), x.dtype)
