"""WKV-7 on tensor cores, in Triton.

A head's state S is [key, value]. For each token (b', k', B' and K' are transposes):

    u = a S        S' = diag(e^w) S + b'u + k'v        y = r S'

Tokens go in chunks of 16. With g the running sum of w in a chunk, r and a are multiplied by the
decay so far, and k and b divided by it. A token decays by e^-1 at most, so that is safe.
In this form the state only gains outer products, and a chunk is a few matrix products:

    U = (I - AB)^-1 (A S + AK V)        Y = R S + RB U + RK V        S' = e^g (S + B'U + K'V)

where AB and AK are A B' and A K' below the diagonal, and RB and RK include the diagonal.

A chunk's *scaled* inputs R, A, K and B, its *triangles* (I - AB)^-1, AK, RB and RK, and its whole
decay depend on neither the state nor the values. So the forward pass has two tilings:

- In a large batch, one program of `forward` does all the work for one head of one segment.
- In a small batch, that would leave most of the GPU idle. `precompute` stores those terms for all
  chunks at once. Each program of `forward` then carries only 16 of the state's columns.

The backward pass first runs forwards again, to store each chunk's initial state, triangles and U.

No kernel is specialised on a count, so the code that passes the check at first use is what runs.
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
def tile(ROWS: tl.constexpr, COLUMNS: tl.constexpr, row_stride):
    """Returns the offsets of a [ROWS, COLUMNS] block from its first element."""
    return tl.arange(0, ROWS)[:, None] * row_stride + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def state_offsets(row, head, heads, SIZE: tl.constexpr):
    return (row * heads + head) * (SIZE * SIZE) + tile(SIZE, SIZE, SIZE)


@triton.jit
def chunk_offsets(start, chunk, head, heads, SIZE: tl.constexpr):
    return ((start + chunk * CHUNK) * heads + head) * SIZE + tile(CHUNK, SIZE, heads * SIZE)


@triton.jit
def within(length, chunk):
    """Returns a [CHUNK, 1] mask that is true for a chunk's tokens before the segment's end."""
    return tl.arange(0, CHUNK)[:, None] < length - chunk * CHUNK


@triton.jit
def load_four(buffer, row, COLUMNS: tl.constexpr):
    """Loads one row of a [rows, 4, CHUNK, COLUMNS] buffer, as four matrices."""
    STRIDE: tl.constexpr = CHUNK * COLUMNS
    at = buffer + row * (4 * STRIDE) + tile(CHUNK, COLUMNS, COLUMNS)
    return tl.load(at), tl.load(at + STRIDE), tl.load(at + 2 * STRIDE), tl.load(at + 3 * STRIDE)


@triton.jit
def store_four(buffer, row, COLUMNS: tl.constexpr, first, second, third, fourth):
    """Stores four matrices as one row of a [rows, 4, CHUNK, COLUMNS] buffer."""
    STRIDE: tl.constexpr = CHUNK * COLUMNS
    at = buffer + row * (4 * STRIDE) + tile(CHUNK, COLUMNS, COLUMNS)
    tl.store(at, first)
    tl.store(at + STRIDE, second)
    tl.store(at + 2 * STRIDE, third)
    tl.store(at + 3 * STRIDE, fourth)


@triton.jit
def this_program(table, first_segment, heads):
    """Returns the segment and head that this Triton program works on.

    They are followed by the segment's start, its length, and the number of its first chunk, by
    which the buffers that hold something for each chunk are indexed.
    """
    program = tl.program_id(0).to(tl.int64)
    segment = first_segment + program // heads
    start, length = tl.load(table + 3 * segment), tl.load(table + 3 * segment + 1)
    return segment, program % heads, start, length.to(tl.int32), start // CHUNK + segment


@triton.jit
def scale_inputs(R, W, K, A, B, at, real):
    """Loads a chunk, and returns its scaled inputs R, A, K and B, and its whole decay."""
    w = load(W, at, real)
    g = tl.cumsum(w, 0)
    r, a = load(R, at, real) * tl.exp(g), load(A, at, real) * tl.exp(g - w)
    k, b = load(K, at, real) * tl.exp(-g), load(B, at, real) * tl.exp(-g)
    return r, a, k, b, tl.exp(tl.sum(w, 0))


@triton.jit
def compute_triangles(r, a, k, b, PRECISION: tl.constexpr):
    """Returns (I - AB)^-1, AK, RB and RK."""
    solve = inverse_of_identity_less(below_diagonal(dot(a, tl.trans(b), PRECISION)), PRECISION)
    ak = below_diagonal(dot(a, tl.trans(k), PRECISION))
    rb = up_to_diagonal(dot(r, tl.trans(b), PRECISION))
    rk = up_to_diagonal(dot(r, tl.trans(k), PRECISION))
    return solve, ak, rb, rk


@triton.jit(do_not_specialize=["heads"])
def precompute(
    table, heads, R, W, K, A, B, scaled, triangles, decays,
    SIZE: tl.constexpr, PRECISION: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Stores the scaled inputs, the triangles and the whole decay of each chunk.

    The programs along the grid's second axis take a segment's chunks in turn.
    """
    _, head, start, length, first_chunk = this_program(table, 0, heads)
    chunks = tl.cdiv(length, CHUNK)
    for chunk in tl.range(tl.program_id(1), chunks, tl.num_programs(1), num_stages=STAGES):
        at = chunk_offsets(start, chunk, head, heads, SIZE)
        r, a, k, b, decay = scale_inputs(R, W, K, A, B, at, within(length, chunk))
        solve, ak, rb, rk = compute_triangles(r, a, k, b, PRECISION)
        row = (first_chunk + chunk) * heads + head
        store_four(scaled, row, SIZE, r, a, k, b)
        store_four(triangles, row, CHUNK, solve, ak, rb, rk)
        tl.store(decays + row * SIZE + tl.arange(0, SIZE), decay)


@triton.jit(do_not_specialize=["first_segment", "heads"])
def forward(
    table, first_segment, heads, R, W, K, V, A, B, scaled, triangles, decays,
    entry_states, outputs, states,
    SIZE: tl.constexpr, PRECISION: tl.constexpr, STAGES: tl.constexpr,
    COLUMNS: tl.constexpr, PRECOMPUTED: tl.constexpr, FOR_BACKWARD: tl.constexpr,
):  # fmt: skip
    """Carries `COLUMNS` columns of one head's state through one segment.

    `entry_states` holds the initial state of each segment of this launch. It writes Y to `outputs`
    and the final state to `states`. With `FOR_BACKWARD`, it writes U and each chunk's initial state
    in their place, and also the triangles unless they are `PRECOMPUTED`.

    The state, V, U and Y are held transposed. Triton divides the rows of a chain of products among
    the warps, 16 to each, so with tokens as rows every warp would repeat the same work.
    """
    segment, head, start, length, first_chunk = this_program(table, first_segment, heads)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    in_state = column + SIZE * tl.arange(0, SIZE)[None, :]
    entry = (segment - first_segment) * heads + head
    state = tl.load(entry_states + entry * (SIZE * SIZE) + in_state)
    for chunk in tl.range(0, tl.cdiv(length, CHUNK), num_stages=STAGES):
        row = (first_chunk + chunk) * heads + head
        if PRECOMPUTED:
            r, a, k, b = load_four(scaled, row, SIZE)
            solve, ak, rb, rk = load_four(triangles, row, CHUNK)
            decay = tl.load(decays + row * SIZE + tl.arange(0, SIZE))
        else:
            at = chunk_offsets(start, chunk, head, heads, SIZE)
            r, a, k, b, decay = scale_inputs(R, W, K, A, B, at, within(length, chunk))
            solve, ak, rb, rk = compute_triangles(r, a, k, b, PRECISION)
            if FOR_BACKWARD:
                store_four(triangles, row, CHUNK, solve, ak, rb, rk)
        # Transposing V once it is loaded would keep Triton 3.6 from copying it asynchronously.
        token = chunk * CHUNK + tl.arange(0, CHUNK)[None, :]
        own, is_own = ((start + token) * heads + head) * SIZE + column, token < length
        v = load(V, own, is_own)
        u = dot(state, tl.trans(a), PRECISION) + dot(v, tl.trans(ak), PRECISION)
        u = dot(u, tl.trans(solve), PRECISION)
        if FOR_BACKWARD:
            tl.store(states + row * (SIZE * SIZE) + in_state, state)
            tl.store(outputs + own, u, is_own)
        else:
            y = dot(state, tl.trans(r), PRECISION) + dot(u, tl.trans(rb), PRECISION)
            tl.store(outputs + own, y + dot(v, tl.trans(rk), PRECISION), is_own)
        state = (state + dot(u, b, PRECISION) + dot(v, k, PRECISION)) * decay[None, :]
    if not FOR_BACKWARD:
        tl.store(states + (segment * heads + head) * (SIZE * SIZE) + in_state, state)


@triton.jit(do_not_specialize=["first_segment", "heads"])
def backward(
    table, first_segment, heads, R, W, K, V, A, B, triangles, U, chunk_states, D_Y, d_states,
    D_R, D_W, D_K, D_V, D_A, D_B,
    SIZE: tl.constexpr, PRECISION: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Computes the inputs' gradients for one head of one segment.

    The segment's row of `d_states` holds the gradient of its final state on entry, and of its
    initial state on exit.
    """
    segment, head, start, length, first_chunk = this_program(table, first_segment, heads)
    d_state = tl.load(d_states + state_offsets(segment, head, heads, SIZE))
    chunks = tl.cdiv(length, CHUNK)
    # Addresses that are hoisted out of this loop would take registers that it cannot spare.
    for done in tl.range(0, chunks, num_stages=STAGES, disable_licm=True):
        chunk = chunks - 1 - done
        at, real = chunk_offsets(start, chunk, head, heads, SIZE), within(length, chunk)
        state = tl.load(chunk_states + state_offsets(first_chunk + chunk, head, heads, SIZE))
        solve, ak, rb, rk = load_four(triangles, (first_chunk + chunk) * heads + head, CHUNK)
        w, v, u, d_y = load(W, at, real), load(V, at, real), load(U, at, real), load(D_Y, at, real)
        g = tl.cumsum(w, 0)
        r, a = load(R, at, real) * tl.exp(g), load(A, at, real) * tl.exp(g - w)
        k, b = load(K, at, real) * tl.exp(-g), load(B, at, real) * tl.exp(-g)
        d_state *= tl.exp(tl.sum(w, 0))[:, None]  # now that of S + B'U + K'V
        d_whole_decay = tl.sum(d_state * state, 1)

        # The order of what follows decides whether registers spill. A test checks that none do.
        d_rb = up_to_diagonal(dot(d_y, tl.trans(u), PRECISION))
        d_rk = up_to_diagonal(dot(d_y, tl.trans(v), PRECISION))
        d_r = dot(d_y, tl.trans(state), PRECISION)
        d_r = d_r + dot(d_rb, b, PRECISION) + dot(d_rk, k, PRECISION)
        tl.store(D_R + at, d_r * tl.exp(g), real)

        d_u = dot(tl.trans(rb), d_y, PRECISION) + dot(b, d_state, PRECISION)
        d_u = dot(tl.trans(solve), d_u, PRECISION)  # with what it does to later tokens' u
        d_v = dot(tl.trans(rk), d_y, PRECISION) + dot(tl.trans(ak), d_u, PRECISION)
        tl.store(D_V + at, d_v + dot(k, d_state, PRECISION), real)

        d_ab = below_diagonal(dot(d_u, tl.trans(u), PRECISION))
        d_ak = below_diagonal(dot(d_u, tl.trans(v), PRECISION))
        d_a = dot(d_u, tl.trans(state), PRECISION)
        d_a = d_a + dot(d_ab, b, PRECISION) + dot(d_ak, k, PRECISION)
        tl.store(D_A + at, d_a * tl.exp(g - w), real)

        d_b, d_k = dot(u, tl.trans(d_state), PRECISION), dot(v, tl.trans(d_state), PRECISION)
        d_whole_decay_by_token = d_b * b + d_k * k
        d_state += dot(tl.trans(r), d_y, PRECISION) + dot(tl.trans(a), d_u, PRECISION)
        d_b += dot(tl.trans(d_ab), a, PRECISION) + dot(tl.trans(d_rb), r, PRECISION)
        d_k += dot(tl.trans(d_ak), a, PRECISION) + dot(tl.trans(d_rk), r, PRECISION)
        tl.store(D_B + at, d_b * tl.exp(-g), real)
        tl.store(D_K + at, d_k * tl.exp(-g), real)

        # A token's w enters g at that token and all later ones, but does not scale its own a.
        d_g = d_r * r + d_a * a - d_b * b - d_k * k
        d_first_w = d_whole_decay + tl.sum(d_g + d_whole_decay_by_token, 0)
        tl.store(D_W + at, d_first_w[None, :] - tl.cumsum(d_g, 0) + d_g - d_a * a, real)
    tl.store(d_states + state_offsets(segment, head, heads, SIZE), d_state)


@triton.jit(do_not_specialize=["first_segment", "end", "heads"])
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


@triton.jit(do_not_specialize=["heads"])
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
