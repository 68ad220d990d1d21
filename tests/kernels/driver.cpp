// Runs the kernel named by SOURCE once in each direction, on arrays of exactly the right size, for
// the sanitizers. With an argument, y is one element short.
#include SOURCE

template <class T>
T* array(int64_t size, float value = -0.25f) {
  static std::vector<std::vector<T>> arrays;
  return arrays.emplace_back(size, T(value)).data();
}

int main(int argc, char**) {
  // Lengths on either side of a tile, and empty segments, on three levels.
  const std::vector<Segment> table{{0, 19, -1}, {19, 0, -1}, {19, 8, -1}, {27, 9, 0},
                                   {36, 0, 0},  {36, 1, 1},  {37, 17, 3}};
  const std::vector<int64_t> levels{0, 3, 6, 7};
  const int64_t count = table.size(), roots = 3, heads = 2, width = heads * kSize, all = 54 * width;
  const Batch batch{3, levels.data(), heads, table.data(), 0, nullptr};
  const auto tokens = [&] { return array<Scalar>(all); };
  const auto floats = [&] { return array<float>(all); };
#if VERSION == 4
  const int64_t state = 2 * width;
  const Inputs in{array<float>(width), array<float>(width), tokens(), tokens()};
  const Gradients out{array<float>(count * width), array<float>(count * width), tokens(), tokens()};
  const Traces scratch{floats(), floats(), floats()};
#else
  const int64_t state = kSize * width;
  const Inputs in{tokens(), floats(), tokens(), tokens(), tokens(), tokens()};
  const Gradients out{tokens(), floats(), tokens(), tokens(), tokens(), tokens()};
  const Scratch scratch{floats(), floats(), floats()};
#endif
  const auto states = [&](int64_t rows) { return array<float>(rows * state); };
  float *initial = states(roots), *final = states(count);
  return wkv_forward(&batch, &in, initial, array<Scalar>(all - (argc > 1)), final) ||
         wkv_backward(&batch, &in, initial, final, tokens(), states(count), states(count), &out,
                      &scratch);
}
