// Walks a packed batch on OpenMP threads. One job is one head of one segment.
#pragma once

#include <cstdint>

#ifdef __SSE__
#include <xmmintrin.h>
#endif

struct Segment {
  int64_t start, length, stem;
};

// Gradients fade over a long segment, and many processors are slow on denormal numbers.
struct FlushDenormals {
#ifdef __SSE__
  const unsigned saved = _mm_getcsr();
  FlushDenormals() { _mm_setcsr(saved | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(saved); }
#endif
};

struct Packed {
  int64_t count, stems, heads, threads;
  const Segment* segments;
  int64_t state_size;  // floats in one segment's state, all heads together

  const float* entry_state(int64_t s, const float* initial, const float* final) const {
    return s < stems ? initial + s * state_size : final + segments[s].stem * state_size;
  }

  // Stems, then the branches that start from them.
  template <class Job>
  void forward(Job job) const {
    each(0, stems, job);
    each(stems, count, job);
  }

  // A job turns its segment's row of d_state from the gradient of the final state into that of
  // the entry state. Branches go first, and hand theirs to their stem in a fixed order.
  template <class Job>
  void backward(float* d_state, Job job) const {
    each(stems, count, job);
    for (int64_t s = stems; s < count; ++s)
      for (int64_t i = 0; i < state_size; ++i)
        d_state[segments[s].stem * state_size + i] += d_state[s * state_size + i];
    each(0, stems, job);
  }

  template <class Job>
  void each(int64_t first, int64_t end, Job job) const {
    if (first == end) return;
#pragma omp parallel num_threads(threads)
    {
      [[maybe_unused]] const FlushDenormals flush;
#pragma omp for schedule(dynamic)
      for (int64_t i = first * heads; i < end * heads; ++i) job(i / heads, i % heads);
    }
  }
};
