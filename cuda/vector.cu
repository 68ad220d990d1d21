// WKV-4. A channel's state is a weighted mean of past values and the logarithm of its weight.
// Channels are independent, so a thread keeps one in registers and needs no other thread.
#include "common.cuh"

// Outside the anonymous namespace, or nvcc would not export the functions that take them.
struct Inputs {
  const float *w, *u;
  const Scalar *k, *v;
};

struct Gradients {
  float *w, *u;  // a row for each segment
  Scalar *k, *v;
};

// What the backward pass needs of one token: its value - the running mean, and the token's share
// of the output and of the next state.
struct Trace {
  float gap, output_share, state_share;
};

struct Traces {
  float *gap, *output_share, *state_share;
};

namespace {

// Inside a segment the weight is scale * e^peak, which needs no logarithm for each token.
struct Mean {
  float value, peak, scale;

  __device__ Trace advance(float w, float u, float k, float v) {
    const float lead = u + k - peak, ratio = expf(-fabsf(lead));
    const float output_share = lead > 0 ? 1 / (1 + scale * ratio) : ratio / (ratio + scale);
    const float next_peak = fmaxf(peak + w, k), fresh = expf(k - next_peak);
    // In this order, what `peak + w` lost to rounding goes into the scale.
    scale = scale * expf(peak - next_peak + w) + fresh;
    peak = next_peak;
    const Trace trace{v - value, output_share, fresh / scale};
    value += trace.state_share * trace.gap;
    return trace;
  }
};

constexpr int kAhead = 8;  // tokens loaded together, so that their latency is paid once

// Calls visit(offset, mean before, trace) for each token.
template <class Visit>
__device__ Mean run(const Place& place, const Inputs& in, const float* entry, Visit visit) {
  const int64_t channel = place.channel(), length = place.segment.length;
  const float w = in.w[channel], u = in.u[channel];
  Mean mean{entry[channel], entry[place.width + channel], 1};
  for (int64_t first = 0; first < length; first += kAhead) {
    float k[kAhead], v[kAhead];
#pragma unroll
    for (int t = 0; t < kAhead; ++t) {
      const int64_t at = place.at(first + t < length ? first + t : first);
      k[t] = in.k[at], v[t] = in.v[at];
    }
#pragma unroll
    for (int t = 0; t < kAhead; ++t)
      if (first + t < length) {
        const float before = mean.value;
        visit(place.at(first + t), before, mean.advance(w, u, k[t], v[t]));
      }
  }
  return mean;
}

__global__ void __launch_bounds__(kSize)
    forward(Batch batch, int64_t first, Inputs in, const float* initial, Scalar* y, float* final) {
  const Place place(batch, first);
  const Mean mean = run(place, in, place.entry(initial, final, 2 * place.width),
                        [&](int64_t at, float before, Trace trace) {
                          y[at] = before + trace.output_share * trace.gap;
                        });
  float* state = final + place.index * 2 * place.width + place.channel();
  state[0] = mean.value;
  state[place.width] = mean.peak + logf(mean.scale);
}

__global__ void __launch_bounds__(kSize)
    backward(Batch batch, int64_t first, Inputs in, const float* initial, const float* final,
             const Scalar* d_y, const float* d_final, float* d_entry, Gradients out, Traces kept) {
  const Place place(batch, first);
  run(place, in, place.entry(initial, final, 2 * place.width), [&](int64_t at, float, Trace trace) {
    kept.gap[at] = trace.gap;
    kept.output_share[at] = trace.output_share;
    kept.state_share[at] = trace.state_share;
  });

  const int64_t state = place.index * 2 * place.width + place.channel();
  float d_mean = d_final[state], d_weight = d_final[state + place.width], d_w = 0, d_u = 0;
  for (int64_t last = place.segment.length - 1; last >= 0; last -= kAhead) {
    Trace traces[kAhead];
    float d_out[kAhead];
#pragma unroll
    for (int t = 0; t < kAhead; ++t) {
      const int64_t at = place.at(t <= last ? last - t : last);
      traces[t] = {kept.gap[at], kept.output_share[at], kept.state_share[at]};
      d_out[t] = d_y[at];
    }
#pragma unroll
    for (int t = 0; t < kAhead; ++t)
      if (t <= last) {
        const auto [gap, output_share, state_share] = traces[t];
        // Each share is a sigmoid. These are the gradients of their arguments.
        const float via_output = d_out[t] * gap * output_share * (1 - output_share);
        const float via_state = d_mean * gap * state_share * (1 - state_share);
        const float d_decayed = d_weight * (1 - state_share) - via_state;
        out.k[place.at(last - t)] = via_output + via_state + d_weight * state_share;
        out.v[place.at(last - t)] = d_out[t] * output_share + d_mean * state_share;
        d_w += d_decayed;
        d_u += via_output;
        d_mean = d_out[t] * (1 - output_share) + d_mean * (1 - state_share);
        d_weight = d_decayed - via_output;
      }
  }
  d_entry[state] = d_mean;
  d_entry[state + place.width] = d_weight;
  out.w[place.index * place.width + place.channel()] = d_w;
  out.u[place.index * place.width + place.channel()] = d_u;
}

}  // namespace

extern "C" const char* wkv_forward(const Batch* batch, const Inputs* in, const float* initial,
                                   Scalar* y, float* final) {
  Launcher launch(*batch);
  for (int64_t level = 0; level < batch->depth; ++level)
    launch.level(level, forward, *in, initial, y, final);
  return launch.error();
}

extern "C" const char* wkv_backward(const Batch* batch, const Inputs* in, const float* initial,
                                    const float* final, const Scalar* d_y, float* d_final,
                                    float* d_entry, const Gradients* out, const Traces* scratch) {
  Launcher launch(*batch);
  for (int64_t level = batch->depth - 1; level >= 0; --level) {
    launch.level(level, backward, *in, initial, final, d_y, d_final, d_entry, *out, *scratch);
    if (level) launch.level(level - 1, hand_over, batch->levels[level + 1], 2, d_entry, d_final);
  }
  return launch.error();
}
