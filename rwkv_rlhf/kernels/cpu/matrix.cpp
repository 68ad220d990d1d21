// WKV-6 and WKV-7, chosen by -DVERSION. A head's state S is [key, value], vectorised over values:
//
//     7:    S' = diag(e^w) S + b (a·S) + k v        y = r·S'
//     6:    S' = diag(e^w) S + k v                  y = r·S
//
// So WKV-6 is WKV-7 without b and r: WKV-6's r takes the place of a, and a·S is the output.
//
// The forward pass saves nothing. The backward pass runs the recurrence again to store the state
// every kChunk tokens, and once more within each chunk, so it never divides by the decay.
#include <cstring>
#include <initializer_list>
#include <memory>

#include "packed.h"
#include "row.h"

namespace {

constexpr bool kErases = VERSION == 7;
constexpr int kChunk = 16;

struct alignas(64) State {
  Vec rows[kSize][kVecs];
};

// A head's rows are too far apart for the hardware prefetcher, for both reads and writes.
void prefetch(std::initializer_list<const float*> arrays, int64_t at) {
  for (const float* array : arrays)
    if (array) prefetch_row(array + at);
}

struct Inputs {
  const float *r, *w, *k, *v, *a, *b;

  Row decay(int64_t at) const { return map(exp_negative, load(w + at)); }
};

struct Gradients {
  float *r, *w, *k, *v, *a, *b;
};

template <class Struct, class Float>
Struct named(Float* const* x) {
  if constexpr (kErases) return {x[0], x[1], x[2], x[3], x[4], x[5]};
  else return {nullptr, x[1], x[2], x[3], x[0], nullptr};
}

// Advances the state `from` over the tokens at offsets at, at + stride, ... Token t stores its
// state in to(t), which may be the state that it read, and calls visit(t, a·S, y).
template <class To, class Visit>
void advance(const Inputs& in, int64_t at, int64_t stride, int64_t length, const State* from,
             To to, Visit visit) {
  if (length == 0) return;
  Row read = {};
  for (int i = 0; i < kSize; ++i)
    for (int j = 0; j < kVecs; ++j) read.part[j] += in.a[at + i] * from->rows[i][j];

  for (int64_t t = 0; t < length; ++t, at += stride) {
    if (t + 2 < length) prefetch({in.r, in.w, in.k, in.v, in.a, in.b}, at + 2 * stride);
    // The next token's a·S is summed while each row is still in a register.
    const float* next_a = in.a + at + (t + 1 < length ? stride : 0);
    const Row decay = in.decay(at), v = load(in.v + at);
    Row y = {}, next_read = {};
    State* state = to(t);
    for (int i = 0; i < kSize; ++i) {
      const float d = decay[i], k = in.k[at + i], a = next_a[i];
      const float b = kErases ? in.b[at + i] : 0, r = kErases ? in.r[at + i] : 0;
      for (int j = 0; j < kVecs; ++j) {
        Vec s = d * from->rows[i][j] + k * v.part[j];
        if constexpr (kErases) s += b * read.part[j], y.part[j] += r * s;
        state->rows[i][j] = s;
        next_read.part[j] += a * s;
      }
    }
    visit(t, read, kErases ? y : read);
    read = next_read;
    from = state;
  }
}

// Backpropagates through one token: turns `d` from the gradient of `after` into that of `before`.
void retreat(const Inputs& in, const Gradients& out, int64_t at, const Row& d_y, const Row& read,
             const State& before, const State& after, State& d) {
  const Row decay = in.decay(at), v = load(in.v + at);
  Row d_v = {}, d_read = kErases ? Row{} : d_y;
  Vec d_r[kSize], d_w[kSize], d_k[kSize], d_a[kSize], d_b[kSize];  // lanes still to be summed

  for (int i = 0; i < kSize; ++i) {
    const float k = in.k[at + i], b = kErases ? in.b[at + i] : 0, r = kErases ? in.r[at + i] : 0;
    Vec sum_r = {}, sum_k = {}, sum_b = {};
    for (int j = 0; j < kVecs; ++j) {
      Vec g = d.rows[i][j];
      if constexpr (kErases) {
        d.rows[i][j] = g += r * d_y.part[j];
        sum_r += after.rows[i][j] * d_y.part[j];
        sum_b += g * read.part[j];
        d_read.part[j] += b * g;
      }
      sum_k += g * v.part[j];
      d_v.part[j] += k * g;
    }
    d_r[i] = sum_r, d_k[i] = sum_k, d_b[i] = sum_b;
  }
  for (int i = 0; i < kSize; ++i) {
    const float kept = decay[i], a = in.a[at + i];
    Vec sum_w = {}, sum_a = {};
    for (int j = 0; j < kVecs; ++j) {
      const Vec g = kept * d.rows[i][j], s = before.rows[i][j];
      sum_w += g * s;
      sum_a += d_read.part[j] * s;
      d.rows[i][j] = g + a * d_read.part[j];
    }
    d_w[i] = sum_w, d_a[i] = sum_a;
  }

  store(out.v + at, d_v);
  for (int j = 0; j < kVecs; ++j) {
    vecs(out.w + at)[j] = sum_rows(d_w + j * kLanes);
    vecs(out.k + at)[j] = sum_rows(d_k + j * kLanes);
    vecs(out.a + at)[j] = sum_rows(d_a + j * kLanes);
    if constexpr (kErases) {
      vecs(out.r + at)[j] = sum_rows(d_r + j * kLanes);
      vecs(out.b + at)[j] = sum_rows(d_b + j * kLanes);
    }
  }
}

constexpr int64_t kFloats = kSize * kSize;  // in one head's state

}  // namespace

extern "C" void wkv_forward(int64_t count, int64_t roots, int64_t heads, int64_t threads,
                            const Segment* segments, const float* const* inputs,
                            const float* initial, float* y, float* final) {
  const Packed batch{count, roots, heads, threads, segments, heads * kFloats};
  const auto in = named<Inputs>(inputs);
  const int64_t stride = heads * kSize;
  batch.forward([&](int64_t s, int64_t h) {
    const int64_t at = segments[s].start * stride + h * kSize;
    State state;
    std::memcpy(&state, batch.entry_state(s, initial, final) + h * kFloats, 4 * kFloats);
    advance(
        in, at, stride, segments[s].length, &state, [&](int64_t) { return &state; },
        [&](int64_t t, const Row&, const Row& out) {
          store(y + at + t * stride, out);
          if (t + 2 < segments[s].length) prefetch({y}, at + (t + 2) * stride);
        });
    std::memcpy(final + (s * heads + h) * kFloats, &state, 4 * kFloats);
  });
}

extern "C" void wkv_backward(int64_t count, int64_t roots, int64_t heads, int64_t threads,
                             const Segment* segments, const float* const* inputs,
                             const float* initial, const float* final, const float* d_y,
                             float* d_state, float* const* gradients) {
  const Packed batch{count, roots, heads, threads, segments, heads * kFloats};
  const auto in = named<Inputs>(inputs);
  const auto out = named<Gradients>(gradients);
  const int64_t stride = heads * kSize;
  batch.backward(d_state, [&](int64_t s, int64_t h) {
    const int64_t length = segments[s].length, chunks = (length + kChunk - 1) / kChunk;
    if (length == 0) return;
    const int64_t first = segments[s].start * stride + h * kSize;
    const std::unique_ptr<State[]> scratch(new State[kChunk + chunks]);
    State *after = scratch.get(), *marks = after + kChunk;

    std::memcpy(marks, batch.entry_state(s, initial, final) + h * kFloats, 4 * kFloats);
    advance(
        in, first, stride, (chunks - 1) * kChunk, marks,
        [&](int64_t t) { return marks + t / kChunk + 1; }, [](int64_t, const Row&, const Row&) {});

    State d;
    std::memcpy(&d, d_state + (s * heads + h) * kFloats, 4 * kFloats);
    for (int64_t c = chunks - 1; c >= 0; --c) {
      const int64_t at = first + c * kChunk * stride;
      const int64_t tokens = std::min<int64_t>(kChunk, length - c * kChunk);
      Row reads[kChunk];
      advance(
          in, at, stride, tokens, marks + c, [&](int64_t t) { return after + t; },
          [&](int64_t t, const Row& read, const Row&) {
            reads[t] = read;
            prefetch({d_y, out.r, out.w, out.k, out.v, out.a, out.b}, at + t * stride);
          });
      for (int64_t t = tokens - 1; t >= 0; --t)
        retreat(in, out, at + t * stride, load(d_y + at + t * stride), reads[t],
                t ? after[t - 1] : marks[c], after[t], d);
    }
    std::memcpy(d_state + (s * heads + h) * kFloats, &d, 4 * kFloats);
  });
}
