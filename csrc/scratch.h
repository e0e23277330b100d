// Working memory for one kernel call.
#pragma once

#include "kernels.h"

namespace weft {

constexpr size_t kCacheLine = 64;

inline byte* align_to_line(void* pointer) {
  return static_cast<byte*>(pointer) + -reinterpret_cast<uintptr_t>(pointer) % kCacheLine;
}

// Comes from MLX's allocator, which reuses it and counts it against the memory budget.
class Scratch {
 public:
  explicit Scratch(size_t bytes);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  template <class T = byte>
  T* data() const {
    return reinterpret_cast<T*>(data_);
  }

 private:
  void* buffer_;
  byte* data_;
};

// Rows that are padded to whole chunks.
struct ScratchRows : Rows {
  ScratchRows(int rows, int columns, Type type)
      : Rows{nullptr, type, size_t(chunks_in(columns)) * kChunk},
        memory(rows * stride * size_of(type)) {
    data = memory.data();
  }

  Scratch memory;
};

}  // namespace weft
