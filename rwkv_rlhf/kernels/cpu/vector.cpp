// WKV-4. A channel's state is a weighted mean of past values and the logarithm of its weight.
// The backward pass runs the recurrence again, so the forward pass saves nothing.
#include <cmath>
#include <memory>

#include "packed.h"
#include "simd.h"

namespace {

// What the backward pass needs of one token: its value - the running mean, and the token's share
// of the output and of the next state.
struct Trace {
  Vec gap, output_share, state_share;
};

// Inside a segment the weight is scale * e^peak, which needs no logarithm for each token.
struct Mean {
  Vec value, peak, scale;

  Trace advance(Vec w, Vec u, Vec k, Vec v) {
    const Vec lead = u + k - peak;
    const Vec ratio = exp_negative(lead > 0 ? -lead : lead);
    const Vec output_share = lead > 0 ? 1 / (1 + scale * ratio) : ratio / (ratio + scale);

    const Vec next_peak = peak + w > k ? peak + w : k;
    const Vec fresh = exp_negative(k - next_peak);
    // In this order, what `peak + w` lost to rounding goes into the scale.
    scale = scale * exp_negative(peak - next_peak + w) + fresh;
    peak = next_peak;
    const Trace trace{v - value, output_share, fresh / scale};
    value += trace.state_share * trace.gap;
    return trace;
  }
};

struct Head {
  const float *w, *u, *k, *v;
  int64_t width, channel;

  // Calls visit(t, j, mean before, trace) for each token and vector, and updates `means`.
  template <class Visit>
  void run(Segment segment, const float* entry, Mean* means, Visit visit) const {
    for (int j = 0; j < kVecs; ++j)
      means[j] = {vecs(entry + channel)[j], vecs(entry + width + channel)[j], splat(1)};
    for (int64_t t = 0; t < segment.length; ++t) {
      const int64_t at = (segment.start + t) * width + channel;
      for (int j = 0; j < kVecs; ++j) {
        const Vec before = means[j].value;
        visit(t, j, before,
              means[j].advance(vecs(w + channel)[j], vecs(u + channel)[j], vecs(k + at)[j],
                               vecs(v + at)[j]));
      }
    }
  }
};

}  // namespace

extern "C" void wkv_forward(int64_t count, int64_t roots, int64_t heads, int64_t threads,
                            const Segment* segments, const float* const* inputs,
                            const float* initial, float* y, float* final) {
  const int64_t width = heads * kSize;
  const Packed batch{count, roots, heads, threads, segments, 2 * width};
  batch.forward([&](int64_t s, int64_t h) {
    const Head head{inputs[0], inputs[1], inputs[2], inputs[3], width, h * kSize};
    float* out = y + segments[s].start * width + head.channel;
    Mean means[kVecs];
    head.run(segments[s], batch.entry_state(s, initial, final), means,
             [&](int64_t t, int j, Vec before, Trace trace) {
               vecs(out + t * width)[j] = before + trace.output_share * trace.gap;
             });
    float* state = final + s * batch.state_size + head.channel;
    for (int i = 0; i < kSize; ++i) {
      const Mean& mean = means[i / kLanes];
      state[i] = mean.value[i % kLanes];
      state[width + i] = mean.peak[i % kLanes] + std::log(mean.scale[i % kLanes]);
    }
  });
}

extern "C" void wkv_backward(int64_t count, int64_t roots, int64_t heads, int64_t threads,
                             const Segment* segments, const float* const* inputs,
                             const float* initial, const float* final, const float* d_y,
                             float* d_state, float* const* gradients) {
  float *d_w = gradients[0], *d_u = gradients[1], *d_k = gradients[2], *d_v = gradients[3];
  const int64_t width = heads * kSize;
  const Packed batch{count, roots, heads, threads, segments, 2 * width};
  batch.backward(d_state, [&](int64_t s, int64_t h) {
    const Segment segment = segments[s];
    const Head head{inputs[0], inputs[1], inputs[2], inputs[3], width, h * kSize};
    const std::unique_ptr<Trace[]> traces(new Trace[segment.length * kVecs]);
    Mean means[kVecs];
    head.run(segment, batch.entry_state(s, initial, final), means,
             [&](int64_t t, int j, Vec, Trace trace) { traces[t * kVecs + j] = trace; });

    Vec* d_mean = vecs(d_state + s * batch.state_size + head.channel);
    Vec* d_weight = d_mean + width / kLanes;
    Vec sum_w[kVecs] = {}, sum_u[kVecs] = {};
    for (int64_t t = segment.length - 1; t >= 0; --t) {
      const int64_t at = (segment.start + t) * width + head.channel;
      for (int j = 0; j < kVecs; ++j) {
        const auto [gap, output_share, state_share] = traces[t * kVecs + j];
        const Vec d_out = vecs(d_y + at)[j];
        // Each share is a sigmoid. These are the gradients of their arguments.
        const Vec via_output = d_out * gap * output_share * (1 - output_share);
        const Vec via_state = d_mean[j] * gap * state_share * (1 - state_share);
        const Vec d_decayed = d_weight[j] * (1 - state_share) - via_state;
        vecs(d_k + at)[j] = via_output + via_state + d_weight[j] * state_share;
        vecs(d_v + at)[j] = d_out * output_share + d_mean[j] * state_share;
        sum_w[j] += d_decayed;
        sum_u[j] += via_output;
        d_mean[j] = d_out * (1 - output_share) + d_mean[j] * (1 - state_share);
        d_weight[j] = d_decayed - via_output;
      }
    }
    for (int j = 0; j < kVecs; ++j) {
      vecs(d_w + s * width + head.channel)[j] = sum_w[j];
      vecs(d_u + s * width + head.channel)[j] = sum_u[j];
    }
  });
}
