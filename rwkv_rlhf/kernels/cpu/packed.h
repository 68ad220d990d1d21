// Walks a packed batch on OpenMP threads. One job is one head of one segment.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#ifdef __SSE__
#include <xmmintrin.h>
#endif

struct Segment {
  int64_t start, length, parent;
};

// Flushes denormal numbers to zero while in scope. Gradients decay over a long segment, and many
// processors are slow on denormals.
struct FlushDenormals {
#ifdef __SSE__
  const unsigned saved = _mm_getcsr();
  FlushDenormals() { _mm_setcsr(saved | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(saved); }
#endif
};

struct Packed {
  int64_t count, roots, heads, threads;
  const Segment* segments;
  int64_t state_size;  // floats in one segment's state, all heads together

  const float* entry_state(int64_t s, const float* initial, const float* final) const {
    return s < roots ? initial + s * state_size : final + segments[s].parent * state_size;
  }

  // Returns each level's first segment, then the segment count. Parent indices never decrease.
  std::vector<int64_t> levels() const {
    std::vector<int64_t> starts{0};
    for (int64_t s = roots; s < count; ++s)
      if (segments[s].parent >= starts.back()) starts.push_back(s);
    starts.push_back(count);
    return starts;
  }

  // Runs the jobs level by level, so that parents finish before their children start.
  template <class Job>
  void forward(Job job) const {
    const auto starts = levels();
    for (size_t level = 0; level + 1 < starts.size(); ++level)
      each(starts[level], starts[level + 1], job);
  }

  // A job turns its segment's row of d_state from the gradient of the final state into that of
  // the entry state. Children go first, and are added to their parent's row in a fixed order.
  template <class Job>
  void backward(float* d_state, Job job) const {
    const auto starts = levels();
    for (size_t level = starts.size() - 1; level-- > 0;) {
      each(starts[level], starts[level + 1], job);
      for (int64_t s = std::max(starts[level], roots); s < starts[level + 1]; ++s)
        for (int64_t i = 0; i < state_size; ++i)
          d_state[segments[s].parent * state_size + i] += d_state[s * state_size + i];
    }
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
