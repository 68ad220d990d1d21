// Shared kernel code. Built with -DHEAD_SIZE=n and -DSCALAR=float, __nv_bfloat16 or __half.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#else
#include "host.h"
#endif

using Scalar = SCALAR;  // of the tokens' vectors; states and sums are always fp32
constexpr int kSize = HEAD_SIZE;

struct Segment {
  int64_t start, length, parent;
};

// One block is one head of one segment, and has a thread for each of the head's channels.
struct Batch {
  int64_t depth;
  const int64_t* levels;  // on the host: each level's first segment, then the segment count
  int64_t heads;
  const Segment* segments;
  int64_t device;
  cudaStream_t stream;
};

// The segment, head and channel that this thread works on. All offsets are 64-bit.
struct Place {
  int64_t index, head, width;
  Segment segment;

  __device__ Place(const Batch& batch, int64_t first)
      : index(first + blockIdx.x / batch.heads),
        head(blockIdx.x % batch.heads),
        width(batch.heads * kSize),
        segment(batch.segments[index]) {}

  __device__ int64_t channel() const { return head * kSize + threadIdx.x; }
  __device__ int64_t at(int64_t token) const { return (segment.start + token) * width + channel(); }

  // The state that the segment starts from, in arrays with `floats` for each segment.
  __device__ const float* entry(const float* initial, const float* final, int64_t floats) const {
    return segment.parent < 0 ? initial + index * floats : final + segment.parent * floats;
  }
};

// Queues kernels on the batch's stream, never waits for them, and keeps the first error.
class Launcher {
 public:
  explicit Launcher(const Batch& batch) : batch_(batch), status_(cudaSetDevice(batch.device)) {}

  template <class Kernel, class... Arguments>
  void over(int64_t first, int64_t end, Kernel kernel, Arguments... arguments) {
    const int64_t blocks = (end - first) * batch_.heads;
    if (status_ != cudaSuccess || blocks == 0) return;
    if (blocks > INT32_MAX) {
      status_ = cudaErrorInvalidConfiguration;
      return;
    }
#ifdef __CUDACC__
    kernel<<<static_cast<unsigned>(blocks), kSize, 0, batch_.stream>>>(batch_, first, arguments...);
#else
    launch_on_host(blocks, kSize, [&] { kernel(batch_, first, arguments...); });
#endif
    status_ = cudaGetLastError();
  }

  // `level` launches a kernel on the segments of one level, and `all` on every segment.
  template <class... Arguments>
  void level(int64_t level, Arguments... arguments) {
    over(batch_.levels[level], batch_.levels[level + 1], arguments...);
  }
  template <class... Arguments>
  void all(Arguments... arguments) {
    over(0, batch_.levels[batch_.depth], arguments...);
  }

  const char* error() const { return status_ == cudaSuccess ? nullptr : cudaGetErrorString(status_); }

 private:
  Batch batch_;
  cudaError_t status_;
};

// Adds the gradients of the children's entry states, which lie before `end`, to that of their
// parent's final state. The order is fixed, so the sum is the same in every run. A state has `rows`
// floats for each channel.
__global__ void hand_over(Batch batch, int64_t first, int64_t end, int rows, const float* d_entry,
                          float* d_final) {
  const Place place(batch, first);
  int64_t low = first;  // the parents never decrease
  for (int64_t high = end; low < high;) {
    const int64_t middle = (low + high) / 2;
    if (batch.segments[middle].parent < place.index) low = middle + 1;
    else high = middle;
  }
  const int64_t floats = rows * place.width;
  for (int64_t s = low; s < end && batch.segments[s].parent == place.index; ++s)
    for (int64_t i = place.channel(); i < floats; i += place.width)
      d_final[place.index * floats + i] += d_entry[s * floats + i];
}
