// The kernels of one instruction set, as lazy MLX operations.
#pragma once

#include <string>

#include "pool.h"
#include "weights.h"

namespace weft {

// The paths that this CPU can run, fastest first.
std::vector<std::string> supported_paths();

// Where a token of a step keeps its keys and values, and the positions that it attends to.
struct Seat {
  int32_t slab, slot, position, first, last;
};

class Backend {
 public:
  Backend(const std::string& path, int threads);

  mx::array linear(const mx::array& x, Shared<PackedMatrix> matrix) const;
  mx::array rows(const mx::array& indices, Shared<PackedMatrix> matrix) const;
  mx::array norm(const mx::array& x, Shared<PackedNorm> norm) const;
  mx::array activate(const mx::array& x, Activation activation) const;
  mx::array mlp(const mx::array& x, Shared<PackedMlp> mlp) const;
  mx::array encoder_layer(const mx::array& x, Shared<PackedLayer> layer) const;

  // Every query sees every key. All are [sequences, tokens, heads, size], and the mask, which is
  // added to the scores, is [sequences, queries, keys].
  mx::array attend_all(const mx::array& queries, const mx::array& keys, const mx::array& values,
                       float scale, const Optional& mask) const;

  // These two write into `slabs`: for each slab, and in a stack for each of its layers, the keys
  // and then the values. Each is one array [slots, heads, columns, size], or three if quantized.
  // MLX knows nothing of the writes, so the caller must queue the result at once.
  mx::array attend(const mx::array& queries, const Optional& keys, const Optional& values,
                   const Arrays& slabs, std::vector<Seat> seats, float scale,
                   const Optional& sinks) const;
  mx::array decode(const mx::array& x, Shared<PackedStack> stack, const Arrays& slabs,
                   std::vector<Seat> seats) const;

  mx::array choose(const mx::array& logits, const mx::array& settings,
                   const Optional& allowed) const;
  mx::array log_sum_exp(const mx::array& logits) const;

 private:
  Pool& pool() const { return Pool::of_this_thread(threads_); }

  const Kernels* kernels_;
  int threads_;
};

}  // namespace weft
