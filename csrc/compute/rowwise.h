// What works on a row at a time: norms and activations.
#pragma once

#include "compute/vectors.h"
#include "pool.h"

namespace weft::WEFT_PATH {

// Calls work(row) for every row. A few rows are not worth another thread's time.
template <class Work>
void for_rows(Pool& pool, int rows, Work work) {
  constexpr int kTaskRows = 24;
  pool.run(ceil_div(rows, kTaskRows), [&](int task, int) {
    for (int row = task * kTaskRows; row < min(rows, (task + 1) * kTaskRows); ++row) work(row);
  });
}

// Calls emit(index, chunk) with each chunk of the normalized row.
template <class Emit>
void normalize(Rows x, int row, const Norm& norm, Emit emit) {
  const int size = norm.size;
  const auto mean_of = [&](auto term) {
    Floats sum{};
    for (int i = 0; i < size; i += kLanes) {
      const Floats terms = term(load(x.at(row, i), x.type, size - i));
      sum += lane_numbers() < size - i ? terms : Floats{};
    }
    return sum_of_lanes(sum) / float(size);
  };
  const Floats mean = norm.centered ? mean_of([](Floats v) { return v; }) : Floats{};
  const float variance = mean_of([&](Floats v) { return (v - mean) * (v - mean); })[0];
  const float factor = 1 / __builtin_sqrtf(variance + norm.epsilon);

  for (int index = 0; index < chunks_in(size); ++index) {
    const Chunk chunk = load_chunk(x, row, index, size);
    emit(index, Chunk::of([&](int v) {
           const int i = index * kChunk + v * kLanes;
           return fma((chunk[v] - mean) * factor, read(norm.weight + i), read(norm.bias + i));
         }));
  }
}

inline void norm(Pool& pool, Rows x, int rows, const Norm& norm, Rows out) {
  for_rows(pool, rows, [&](int row) {
    normalize(x, row, norm, [&](int index, const Chunk& chunk) {
      store_chunk(out, row, index, norm.size, chunk);
    });
  });
}

inline void activate_all(Pool& pool, Rows x, size_t count, Activation activation, Rows out) {
  constexpr size_t kRow = 1024;
  for_rows(pool, (count + kRow - 1) / kRow, [&](size_t row) {
    for (size_t i = row * kRow; i < count && i < (row + 1) * kRow; i += kLanes) {
      const int left = count - i < kLanes ? count - i : kLanes;
      store(out.at(0, i), out.type, activate(activation, load(x.at(0, i), x.type, left)), left);
    }
  });
}

}  // namespace weft::WEFT_PATH
