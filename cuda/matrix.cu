// WKV-6 and WKV-7, chosen by -DVERSION. A head's state S is [key, value]:
//
//     7:    u = a·S        S' = diag(e^w) S + b u + k v        y = r·S'
//     6:    y = r·S        S' = diag(e^w) S + k v
//
// So WKV-6 is WKV-7 without b and r: WKV-6's r takes the place of a, and u is the output.
//
// A thread keeps one column of S in registers when it sums over keys, and one row when it sums over
// values. So no sum crosses threads, which synchronise only to load tokens into shared memory.
//
// The backward pass stores no state and never divides by the decay. With G the gradient of S, it
// sweeps the tokens four times:
//
//     columns of S, forwards    u                  rows of G, backwards    dk, db
//     columns of G, backwards   du, dv             rows of S, forwards     dr, da, dw
//
// dw needs G and S at the same token. But their product, summed over a row, changes from token to
// token only by terms that are known, so it is carried along.
#include "common.cuh"

// Outside the anonymous namespace, or nvcc would not export the functions that take them.
struct Inputs {
  const Scalar* r;
  const float* w;
  const Scalar *k, *v, *a, *b;
};

struct Gradients {
  Scalar* r;
  float* w;
  Scalar *k, *v, *a, *b;
};

struct Scratch {
  float *u, *d_u, *written;  // written is k dk + b db, before either is rounded
};

namespace {

constexpr bool kErases = VERSION == 7;

struct alignas(16) Token {
  float r[kSize], decay[kSize], k[kSize], v[kSize], a[kSize], b[kSize];
};

struct alignas(16) TokenAndGradients : Token {
  float d_y[kSize], u[kSize], d_u[kSize], written[kSize];
};

constexpr int kTile = kSize <= 64 ? 8 : kSize <= 128 ? 4 : 2;  // tokens in shared memory
constexpr int64_t kFloats = kSize * kSize;                     // in one head's state

// Four independent accumulators keep the pipeline full, where a single one would stall.
struct Sum {
  float part[4] = {};
  __device__ __forceinline__ void add(int i, float x, float y) { part[i % 4] += x * y; }
  __device__ __forceinline__ float total() const { return part[0] + part[1] + (part[2] + part[3]); }
};

// This thread's part of a head's state: a column (kStride = kSize), or a row (kStride = 1).
template <int kStride>
struct Line {
  float x[kSize];

  __device__ __forceinline__ static int64_t offset(const Place& place) {
    return place.head * kFloats + threadIdx.x * (kSize / kStride);
  }
  __device__ __forceinline__ Line(const Place& place, const float* state) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) x[i] = state[offset(place) + i * kStride];
  }
  __device__ __forceinline__ void store(const Place& place, float* state) const {
#pragma unroll
    for (int i = 0; i < kSize; ++i) state[offset(place) + i * kStride] = x[i];
  }
  __device__ __forceinline__ float dot(const float* other) const {
    Sum sum;
#pragma unroll
    for (int i = 0; i < kSize; ++i) sum.add(i, x[i], other[i]);
    return sum.total();
  }
};
using Column = Line<kSize>;
using Row = Line<1>;

// Calls step(offset, token) for each token of the segment. Each thread loads its own channel, so
// loads are coalesced, and more(offset, token) loads what a sweep needs beside the inputs.
template <bool kBackwards, class Staged, class More, class Step>
__device__ __forceinline__ void sweep(const Place& place, const Inputs& in, Staged* tile, More more,
                                      Step step) {
  const int64_t length = place.segment.length;
  const int own = threadIdx.x;
  const auto offset = [&](int64_t t) { return place.at(kBackwards ? length - 1 - t : t); };
  for (int64_t first = 0; first < length; first += kTile) {
    const int count = length - first < kTile ? length - first : kTile;
#pragma unroll
    for (int t = 0; t < kTile; ++t) {
      const int64_t at = offset(first + (t < count ? t : 0));  // no branch, so all load at once
      Staged& token = tile[t];
      token.k[own] = in.k[at], token.v[own] = in.v[at], token.decay[own] = expf(in.w[at]);
      token.a[own] = (kErases ? in.a : in.r)[at];
      if constexpr (kErases) token.r[own] = in.r[at], token.b[own] = in.b[at];
      more(at, token);
    }
    __syncthreads();
#pragma unroll 1
    for (int t = 0; t < count; ++t) step(offset(first + t), tile[t]);
    __syncthreads();
  }
}

// Writes y and the final states, or for the backward pass u alone.
template <bool kAgain>
__global__ void __launch_bounds__(kSize)
    advance_columns(Batch batch, int64_t first, Inputs in, const float* initial, float* final,
                    Scalar* y, float* read) {
  __shared__ Token tile[kTile];
  const Place place(batch, first);
  const int64_t floats = batch.heads * kFloats;
  Column s(place, place.entry(initial, final, floats));
  sweep<false>(place, in, tile, [](int64_t, Token&) {}, [&](int64_t at, const Token& token) {
    const float u = s.dot(token.a), v = token.v[threadIdx.x];
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      s.x[i] = token.decay[i] * s.x[i] + token.k[i] * v;
      if constexpr (kErases) s.x[i] += token.b[i] * u;
    }
    if constexpr (kAgain) read[at] = u;
    else y[at] = kErases ? s.dot(token.r) : u;
  });
  if constexpr (!kAgain) s.store(place, final + place.index * floats);
}

__global__ void __launch_bounds__(kSize)
    retreat_columns(Batch batch, int64_t first, Inputs in, const Scalar* d_y, const float* d_final,
                    float* d_entry, Gradients out, Scratch scratch) {
  __shared__ TokenAndGradients tile[kTile];
  const Place place(batch, first);
  const int own = threadIdx.x;
  const int64_t state = place.index * batch.heads * kFloats;
  Column g(place, d_final + state);
  const auto more = [&](int64_t at, TokenAndGradients& token) { token.d_y[own] = d_y[at]; };
  sweep<true>(place, in, tile, more, [&](int64_t at, const TokenAndGradients& token) {
    float d_u = token.d_y[own];
    if constexpr (kErases) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) g.x[i] += token.r[i] * d_u;
      scratch.d_u[at] = d_u = g.dot(token.b);
    }
    out.v[at] = g.dot(token.k);
#pragma unroll
    for (int i = 0; i < kSize; ++i) g.x[i] = token.decay[i] * g.x[i] + token.a[i] * d_u;
  });
  g.store(place, d_entry + state);
}

__global__ void __launch_bounds__(kSize)
    sweep_rows(Batch batch, int64_t first, Inputs in, const float* initial, const float* final,
               const Scalar* d_y, const float* d_final, Gradients out, Scratch scratch) {
  __shared__ TokenAndGradients tile[kTile];
  const Place place(batch, first);
  const int own = threadIdx.x;
  const int64_t floats = batch.heads * kFloats;
  const auto more = [&](int64_t at, TokenAndGradients& token) {
    if constexpr (kErases)
      token.d_y[own] = d_y[at], token.u[own] = scratch.u[at], token.d_u[own] = scratch.d_u[at];
    else token.d_u[own] = d_y[at];
  };

  Row g(place, d_final + place.index * floats);
  sweep<true>(place, in, tile, more, [&](int64_t at, const TokenAndGradients& token) {
    const float decay = token.decay[own], a = token.a[own];
    float written = 0;
    if constexpr (kErases) {
      const float r = token.r[own];
#pragma unroll
      for (int j = 0; j < kSize; ++j) g.x[j] += r * token.d_y[j];
      const float d_b = g.dot(token.u);
      out.b[at] = d_b, written = token.b[own] * d_b;
    }
    const float d_k = g.dot(token.v);
    out.k[at] = d_k, scratch.written[at] = written + token.k[own] * d_k;
#pragma unroll
    for (int j = 0; j < kSize; ++j) g.x[j] = decay * g.x[j] + a * token.d_u[j];
  });

  const float* entry = place.entry(initial, final, floats);
  float product = g.dot(entry + Row::offset(place));
  Row s(place, entry);
  const auto all = [&](int64_t at, TokenAndGradients& token) {
    more(at, token);
    token.written[own] = scratch.written[at];
  };
  sweep<false>(place, in, tile, all, [&](int64_t at, const TokenAndGradients& token) {
    const float decay = token.decay[own], k = token.k[own];
    const float d_a = s.dot(token.d_u), d_w = product - token.a[own] * d_a;
    (kErases ? out.a : out.r)[at] = d_a;
    out.w[at] = decay == 0 ? 0 : d_w;  // or a huge w would amplify rounding noise
    product = d_w + token.written[own];
#pragma unroll
    for (int j = 0; j < kSize; ++j) s.x[j] = decay * s.x[j] + k * token.v[j];
    if constexpr (kErases) {
      const float b = token.b[own];
#pragma unroll
      for (int j = 0; j < kSize; ++j) s.x[j] += b * token.u[j];
      const float d_r = s.dot(token.d_y);
      out.r[at] = d_r, product -= token.r[own] * d_r;
    }
  });
}

}  // namespace

extern "C" const char* wkv_forward(const Batch* batch, const Inputs* in, const float* initial,
                                   Scalar* y, float* final) {
  Launcher launch(*batch);
  for (int64_t level = 0; level < batch->depth; ++level)
    launch.level(level, advance_columns<false>, *in, initial, final, y, nullptr);
  return launch.error();
}

// Computes the gradients. It modifies d_final, adding each child's gradient to its parent's row.
extern "C" const char* wkv_backward(const Batch* batch, const Inputs* in, const float* initial,
                                    float* final, const Scalar* d_y, float* d_final, float* d_entry,
                                    const Gradients* out, const Scratch* scratch) {
  Launcher launch(*batch);
  if (kErases)  // not constexpr: nvcc warns of a kernel that is named and never built
    launch.all(advance_columns<true>, *in, initial, final, nullptr, scratch->u);
  for (int64_t level = batch->depth - 1; level >= 0; --level) {
    launch.level(level, retreat_columns, *in, d_y, d_final, d_entry, *out, *scratch);
    if (level) launch.level(level - 1, hand_over, batch->levels[level + 1], kSize, d_entry, d_final);
  }
  launch.all(sweep_rows, *in, initial, final, d_y, d_final, *out, *scratch);
  return launch.error();
}
