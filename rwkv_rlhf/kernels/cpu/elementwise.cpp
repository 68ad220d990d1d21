// The layers' elementwise functions, each in one pass over memory. A kernel has the name and the
// arguments of the PyTorch function that defines it. Its backward pass needs only those arguments.
#include <cmath>

#include "row.h"

struct Counts {
  int64_t tokens, heads, parameters, block, threads;
};

using Tensors = float* const*;

namespace {

constexpr int kAhead = 512;  // floats

struct Call {
  Counts counts;
  float eps;
  Tensors inputs, parameters;
  Tensors outputs;  // in the backward pass, their gradients
  Tensors d_inputs, d_parameters;  // each of the latter has a row of zeros for each block
};

// Where one head of one token lies.
struct Head {
  const Call& call;
  int64_t channel, at_token, at_block;

  // A kernel walks more tensors at once than the hardware can foresee.
  float* in(float* tensor) const {
    prefetch_row(tensor + at_token + kAhead);
    return tensor + at_token;
  }
  Row input(int i) const { return load(in(call.inputs[i])); }
  Row parameter(int i) const { return load(call.parameters[i] + channel); }
  Row d_output(int i) const { return load(in(call.outputs[i])); }
  void set_output(int i, const Row& row) const { store(in(call.outputs[i]), row); }
  void set_d_input(int i, const Row& row) const { store(in(call.d_inputs[i]), row); }
  void add_d_parameter(int i, const Row& row) const {
    store(call.d_parameters[i] + at_block, load(call.d_parameters[i] + at_block) + row);
  }
};

// Each block of tokens has sums of its own, so the result does not depend on the threads.
template <class Function, bool kBackward>
void run(const Call& call) {
  const Counts& n = call.counts;
  const int64_t blocks = (n.tokens + n.block - 1) / n.block, width = n.heads * kSize;
#pragma omp parallel for num_threads(n.threads) schedule(guided)
  for (int64_t block = 0; block < blocks; ++block)
    for (int64_t t = block * n.block; t < std::min((block + 1) * n.block, n.tokens); ++t)
      for (int64_t channel = 0; channel < width; channel += kSize) {
        const Head head{call, channel, t * width + channel, block * width + channel};
        const Function function{head};
        kBackward ? function.backward() : function.forward();
      }
}

struct Mix {
  const Head& h;
  Row start = h.input(0), change = h.input(1) - start;

  void forward() const {
    for (int i = 0; i < h.call.counts.parameters; ++i)
      h.set_output(i, start + change * h.parameter(i));
  }
  void backward() const {
    Row d_start = {}, d_end = {};
    for (int i = 0; i < h.call.counts.parameters; ++i) {
      const Row d = h.d_output(i), weight = h.parameter(i);
      d_start = d_start + d * (1 - weight), d_end = d_end + d * weight;
      h.add_d_parameter(i, d * change);
    }
    h.set_d_input(0, d_start);
    h.set_d_input(1, d_end);
  }
};

struct SquaredReLU {
  const Head& h;
  Row positive = relu(h.input(0));

  void forward() const { h.set_output(0, positive * positive); }
  void backward() const { h.set_d_input(0, h.d_output(0) * positive * 2.f); }
};

struct HeadNorm {
  const Head& h;
  Row centered = h.input(0) - mean(h.input(0)), weight = h.parameter(0);
  float scale = 1 / std::sqrt(mean(centered * centered) + h.call.eps);
  Row normed = centered * scale;

  void forward() const { h.set_output(0, normed * weight + h.parameter(1)); }
  void backward() const {
    const Row d = h.d_output(0), d_normed = d * weight;
    h.set_d_input(0, (d_normed - mean(d_normed) - normed * mean(d_normed * normed)) * scale);
    h.add_d_parameter(0, d * normed);
    h.add_d_parameter(1, d);
  }
};

struct LogDecay {
  static constexpr float kLowest = -0.60653066f;  // -e^-0.5
  const Head& h;
  Row fraction = sigmoid(h.input(0) + h.parameter(0));

  void forward() const { h.set_output(0, fraction * kLowest); }
  void backward() const {
    const Row d_logit = h.d_output(0) * kLowest * fraction * (1 - fraction);
    h.set_d_input(0, d_logit);
    h.add_d_parameter(0, d_logit);
  }
};

struct ValueResidual {
  const Head& h;
  Row v = h.input(0), change = h.input(1) - v, weight = sigmoid(h.input(2) + h.parameter(0));

  void forward() const { h.set_output(0, v + change * weight); }
  void backward() const {
    const Row d_v = h.d_output(0) * (1 - weight), d_logit = d_v * weight * change;
    h.set_d_input(0, d_v);
    h.set_d_input(1, h.d_output(0) * weight);
    h.set_d_input(2, d_logit);
    h.add_d_parameter(0, d_logit);
  }
};

struct Wkv7Keys {
  static constexpr float kMinNorm = 1e-12f;  // as in F.normalize
  const Head& h;
  Row k = h.input(0), rate = sigmoid(h.input(1) + h.parameter(0));
  Row k_k = h.parameter(1), k_a = h.parameter(2), gain = (rate - 1.f) * k_a + 1.f, key = k * k_k;
  float norm = std::sqrt(sum(key * key)), scale = 1 / std::max(norm, kMinNorm);
  Row erased = key * scale;

  void forward() const {
    h.set_output(0, k * gain);
    h.set_output(1, 0 - erased);
    h.set_output(2, erased * rate);
  }
  void backward() const {
    const Row d_k = h.d_output(0), d_b = h.d_output(2), d_erased = d_b * rate - h.d_output(1);
    const float along = norm < kMinNorm ? 0 : sum(d_erased * erased);
    const Row d_key = (d_erased - erased * along) * scale;
    const Row d_logit = (d_k * k * k_a + d_b * erased) * rate * (1 - rate);
    h.set_d_input(0, d_k * gain + d_key * k_k);
    h.set_d_input(1, d_logit);
    h.add_d_parameter(0, d_logit);
    h.add_d_parameter(1, d_key * k);
    h.add_d_parameter(2, d_k * k * (rate - 1.f));
  }
};

struct GatedOutput {
  const Head& h;
  Row r = h.input(1), k = h.input(2), v = h.input(3), gate = h.input(4), r_k = h.parameter(0);
  float bonus = sum(r * k * r_k);
  Row ungated = h.input(0) + v * bonus;

  void forward() const { h.set_output(0, ungated * gate); }
  void backward() const {
    const Row d = h.d_output(0) * gate;
    const float d_bonus = sum(d * v);
    h.set_d_input(0, d);
    h.set_d_input(1, k * r_k * d_bonus);
    h.set_d_input(2, r * r_k * d_bonus);
    h.set_d_input(3, d * bonus);
    h.set_d_input(4, h.d_output(0) * ungated);
    h.add_d_parameter(0, r * k * d_bonus);
  }
};

}  // namespace

#define EXPORT(name, Function)                                                                   \
  extern "C" void name##_forward(const Counts* counts, float eps, Tensors inputs,                \
                                 Tensors parameters, Tensors outputs) {                          \
    run<Function, false>({*counts, eps, inputs, parameters, outputs});                           \
  }                                                                                              \
  extern "C" void name##_backward(const Counts* counts, float eps, Tensors inputs,               \
                                  Tensors parameters, Tensors d_outputs, Tensors d_inputs,       \
                                  Tensors d_parameters) {                                        \
    run<Function, true>({*counts, eps, inputs, parameters, d_outputs, d_inputs, d_parameters});  \
  }

EXPORT(mix, Mix)
EXPORT(squared_relu, SquaredReLU)
EXPORT(head_norm, HeadNorm)
EXPORT(log_decay, LogDecay)
EXPORT(value_residual, ValueResidual)
EXPORT(wkv7_keys, Wkv7Keys)
EXPORT(gated_output, GatedOutput)
