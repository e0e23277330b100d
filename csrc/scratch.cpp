#include "scratch.h"

#include <new>

#include "mlx/allocator.h"

namespace weft {

#ifdef __SANITIZE_ADDRESS__

// The sanitizer sees an overrun only in a block of the exact size.
Scratch::Scratch(size_t bytes)
    : buffer_(operator new(bytes, std::align_val_t(kCacheLine))),
      data_(static_cast<byte*>(buffer_)) {}

Scratch::~Scratch() { operator delete(buffer_, std::align_val_t(kCacheLine)); }

#else

namespace memory = mlx::core::allocator;

Scratch::Scratch(size_t bytes) {
  auto buffer = memory::allocator().malloc(bytes + kCacheLine);
  if (!buffer.ptr()) throw std::bad_alloc();
  buffer_ = buffer.ptr();
  data_ = align_to_line(buffer.raw_ptr());
}

Scratch::~Scratch() { memory::allocator().free(memory::Buffer(buffer_)); }

#endif

}  // namespace weft
