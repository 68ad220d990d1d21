"""WKV-7 on tensor cores, in Triton. One program is one head of one segment.

A head's state S is [key, value]. For each token (b', k', B' and K' are transposes):

    u = a S        S' = diag(e^w) S + b'u + k'v        y = r S'

Tokens go in chunks of 16. With g the running sum of w in a chunk, r and a are multiplied by the
decay so far, and k and b divided by it. A token decays by e^-1 at most, so that is safe.
In this form the state only gains outer products, and a chunk is a few matrix products:

    U = (I - AB)^-1 (A S + AK V)        Y = R S + RB U + RK V        S' = e^g (S + B'U + K'V)

where AB and AK are A B' and A K' below the diagonal, and RB and RK include the diagonal.

The backward pass first runs forwards again, to store the state at the start of each chunk.
"""

import triton
import triton.language as tl

CHUNK = tl.constexpr(16)


@triton.jit
def dot(x, y, PRECISION: tl.constexpr):
    """Multiplies two fp32 matrices in `PRECISION` (bf16, tf32 or tf32x3), accumulating in fp32."""
    if PRECISION == "bf16":
        product = tl.dot(x.to(tl.bfloat16), y.to(tl.bfloat16))
    else:
        product = tl.dot(x, y, input_precision=PRECISION)
    return product


@triton.jit
def below_diagonal(x):
    row = tl.arange(0, CHUNK)
    return tl.where(row[:, None] > row[None, :], x, 0.0)


@triton.jit
def up_to_diagonal(x):
    row = tl.arange(0, CHUNK)
    return tl.where(row[:, None] >= row[None, :], x, 0.0)


@triton.jit
def inverse_of_identity_less(lower, PRECISION: tl.constexpr):
    """Computes (I - lower)^-1 for a strictly lower triangular [CHUNK, CHUNK] matrix.

    It merges the inverses of diagonal blocks in pairs. A power series would suffer from
    cancellation on repeated keys.
    """
    FINER: tl.constexpr = "tf32" if PRECISION == "bf16" else PRECISION
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, lower, 0.0))
    for level in tl.static_range(1, 4):
        corners = tl.where((i ^ j) >> level == 1, lower, 0.0)
        inverse += dot(dot(inverse, corners, FINER), inverse, FINER)
    return inverse


@triton.jit
def load(tokens, offsets, mask):
    """Loads a chunk in fp32.

    Positions past the segment's end are 0, which keeps the state as is.
    """
    return tl.load(tokens + offsets, mask, 0.0).to(tl.float32)


@triton.jit
def state_offsets(row, head, heads, SIZE: tl.constexpr):
    channel = tl.arange(0, SIZE)
    return (row * heads + head) * (SIZE * SIZE) + (channel[:, None] * SIZE + channel[None, :])


@triton.jit
def chunk_offsets(first_token, head, heads, SIZE: tl.constexpr):
    within = tl.arange(0, CHUNK)[:, None] * (heads * SIZE) + tl.arange(0, SIZE)[None, :]
    return (first_token * heads + head) * SIZE + within


@triton.jit
def this_program(table, first_segment, heads):
    """Returns the segment and head that this Triton program works on.

    They are followed by the segment's start, its length, and its first row in the chunk states.
    """
    program = tl.program_id(0).to(tl.int64)
    segment = first_segment + program // heads
    start, length = tl.load(table + 3 * segment), tl.load(table + 3 * segment + 1)
    return segment, program % heads, start, length, start // CHUNK + segment


@triton.jit(do_not_specialize=["first_segment"])
def forward(
    table, first_segment, heads, R, W, K, V, A, B, entry_states, Y, final_states, chunk_states,
    SIZE: tl.constexpr, PRECISION: tl.constexpr, FOR_BACKWARD: tl.constexpr,
):  # fmt: skip
    """Runs WKV-7 on one head of one segment, and writes Y and `final_states`.

    With `FOR_BACKWARD`, it writes only `chunk_states`, the state at the start of each chunk.
    `entry_states` holds the initial state of each segment of this launch.
    """
    segment, head, start, length, first_chunk = this_program(table, first_segment, heads)
    state = tl.load(entry_states + state_offsets(segment - first_segment, head, heads, SIZE))
    done = length * 0
    while done < length:
        if FOR_BACKWARD:
            row = first_chunk + done // CHUNK
            tl.store(chunk_states + state_offsets(row, head, heads, SIZE), state)
        at = chunk_offsets(start + done, head, heads, SIZE)
        real = tl.arange(0, CHUNK)[:, None] < length - done
        w, v = load(W, at, real), load(V, at, real)
        g = tl.cumsum(w, 0)
        a, k, b = load(A, at, real) * tl.exp(g - w), load(K, at, real), load(B, at, real)
        k, b = k * tl.exp(-g), b * tl.exp(-g)

        solve = inverse_of_identity_less(below_diagonal(dot(a, tl.trans(b), PRECISION)), PRECISION)
        ak = below_diagonal(dot(a, tl.trans(k), PRECISION))
        u = dot(solve, dot(a, state, PRECISION) + dot(ak, v, PRECISION), PRECISION)
        if not FOR_BACKWARD:
            r = load(R, at, real) * tl.exp(g)
            y = dot(r, state, PRECISION)
            y += dot(up_to_diagonal(dot(r, tl.trans(b), PRECISION)), u, PRECISION)
            y += dot(up_to_diagonal(dot(r, tl.trans(k), PRECISION)), v, PRECISION)
            tl.store(Y + at, y, real)
        state += dot(tl.trans(b), u, PRECISION) + dot(tl.trans(k), v, PRECISION)
        state *= tl.exp(tl.sum(w, 0))[:, None]
        done += CHUNK
    if not FOR_BACKWARD:
        tl.store(final_states + state_offsets(segment, head, heads, SIZE), state)


@triton.jit(do_not_specialize=["first_segment"])
def backward(
    table, first_segment, heads, R, W, K, V, A, B, chunk_states, D_Y, d_states,
    D_R, D_W, D_K, D_V, D_A, D_B, SIZE: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Computes the inputs' gradients for one head of one segment.

    The segment's row of `d_states` holds the gradient of its final state on entry, and of its
    initial state on exit.
    """
    segment, head, start, length, first_chunk = this_program(table, first_segment, heads)
    d_state = tl.load(d_states + state_offsets(segment, head, heads, SIZE))
    chunk = (length + CHUNK - 1) // CHUNK
    while chunk > 0:
        chunk -= 1
        at = chunk_offsets(start + chunk * CHUNK, head, heads, SIZE)
        real = tl.arange(0, CHUNK)[:, None] < length - chunk * CHUNK
        state = tl.load(chunk_states + state_offsets(first_chunk + chunk, head, heads, SIZE))
        w, v, d_y = load(W, at, real), load(V, at, real), load(D_Y, at, real)
        g = tl.cumsum(w, 0)
        r, a = load(R, at, real) * tl.exp(g), load(A, at, real) * tl.exp(g - w)
        k, b = load(K, at, real) * tl.exp(-g), load(B, at, real) * tl.exp(-g)
        d_state *= tl.exp(tl.sum(w, 0))[:, None]  # now that of S + B'U + K'V
        d_whole_decay = tl.sum(d_state * state, 1)

        solve = inverse_of_identity_less(below_diagonal(dot(a, tl.trans(b), PRECISION)), PRECISION)
        ak = below_diagonal(dot(a, tl.trans(k), PRECISION))
        u = dot(solve, dot(a, state, PRECISION) + dot(ak, v, PRECISION), PRECISION)
        rb = up_to_diagonal(dot(r, tl.trans(b), PRECISION))
        d_u = dot(tl.trans(rb), d_y, PRECISION) + dot(b, d_state, PRECISION)
        d_u = dot(tl.trans(solve), d_u, PRECISION)  # with what it does to later tokens' u
        rk = up_to_diagonal(dot(r, tl.trans(k), PRECISION))
        d_v = dot(tl.trans(rk), d_y, PRECISION) + dot(tl.trans(ak), d_u, PRECISION)
        tl.store(D_V + at, d_v + dot(k, d_state, PRECISION), real)

        # In this order, and with the state read a second time, bf16 spills no register on sm_90.
        d_b, d_k = dot(u, tl.trans(d_state), PRECISION), dot(v, tl.trans(d_state), PRECISION)
        d_whole_decay += tl.sum(d_b * b + d_k * k, 0)
        d_state += dot(tl.trans(r), d_y, PRECISION) + dot(tl.trans(a), d_u, PRECISION)
        state = tl.load(chunk_states + state_offsets(first_chunk + chunk, head, heads, SIZE))
        d_r, d_a = dot(d_y, tl.trans(state), PRECISION), dot(d_u, tl.trans(state), PRECISION)
        d_ab = below_diagonal(dot(d_u, tl.trans(u), PRECISION))
        d_rb = up_to_diagonal(dot(d_y, tl.trans(u), PRECISION))
        d_b += dot(tl.trans(d_ab), a, PRECISION) + dot(tl.trans(d_rb), r, PRECISION)
        d_r += dot(d_rb, b, PRECISION)
        d_a += dot(d_ab, b, PRECISION)
        tl.store(D_B + at, d_b * tl.exp(-g), real)
        d_g = -d_b * b
        d_ak = below_diagonal(dot(d_u, tl.trans(v), PRECISION))
        d_rk = up_to_diagonal(dot(d_y, tl.trans(v), PRECISION))
        d_k += dot(tl.trans(d_ak), a, PRECISION) + dot(tl.trans(d_rk), r, PRECISION)
        d_r += dot(d_rk, k, PRECISION)
        d_a += dot(d_ak, k, PRECISION)
        tl.store(D_K + at, d_k * tl.exp(-g), real)
        d_g -= d_k * k
        tl.store(D_R + at, d_r * tl.exp(g), real)
        tl.store(D_A + at, d_a * tl.exp(g - w), real)

        # A token's w enters g at that token and all later ones, but does not scale its own a.
        d_g += d_r * r + d_a * a
        d_w = (d_whole_decay + tl.sum(d_g, 0))[None, :] - tl.cumsum(d_g, 0) + d_g - d_a * a
        tl.store(D_W + at, d_w, real)
    tl.store(d_states + state_offsets(segment, head, heads, SIZE), d_state)


@triton.jit(do_not_specialize=["first_segment", "end"])
def add_to_parents(table, first_segment, end, heads, d_states, SIZE: tl.constexpr):
    """Adds the `d_states` rows of a segment's children to the segment's own row, in order.

    Only segments with an index below `end` are searched for children.
    """
    segment, head, _, _, _ = this_program(table, first_segment, heads)
    child, high = segment, segment * 0 + end
    while child < high:  # the parents never decrease
        middle = (child + high) // 2
        is_before = tl.load(table + 3 * middle + 2) < segment
        child, high = tl.where(is_before, middle + 1, child), tl.where(is_before, high, middle)
    total = tl.load(d_states + state_offsets(segment, head, heads, SIZE))
    while tl.load(table + 3 * child + 2, child < end, -1) == segment:
        total += tl.load(d_states + state_offsets(child, head, heads, SIZE))
        child += 1
    tl.store(d_states + state_offsets(segment, head, heads, SIZE), total)


@triton.jit
def step(table, heads, R, W, K, V, A, B, states, Y, SIZE: tl.constexpr):
    """Runs one decoding step for each active slot, updating its state in place.

    The kernel is memory-bound, so it computes everything in fp32.
    """
    slot, head, _, length, _ = this_program(table, 0, heads)
    if length > 0:
        at = (slot * heads + head) * SIZE + tl.arange(0, SIZE)
        r, k = tl.load(R + at).to(tl.float32), tl.load(K + at).to(tl.float32)
        a, b = tl.load(A + at).to(tl.float32), tl.load(B + at).to(tl.float32)
        v, decay = tl.load(V + at).to(tl.float32), tl.exp(tl.load(W + at))
        places = states + state_offsets(slot, head, heads, SIZE)
        state = tl.load(places)
        u = tl.sum(a[:, None] * state, 0)
        state = decay[:, None] * state + b[:, None] * u[None, :] + k[:, None] * v[None, :]
        tl.store(places, state)
        tl.store(Y + at, tl.sum(r[:, None] * state, 0).to(Y.dtype.element_ty))
