// Lanczos resizing with Pillow's arithmetic, so with its very pixels, in vector registers.
#pragma once

#include <cstdint>
#include <span>

namespace weft {

struct Size {
  int width, height;
};

// Takes RGBX pixels from the first size through each of the others, across and then down.
// No size in between is ever held whole.
void lanczos(const uint8_t* from, std::span<const Size> sizes, uint8_t* to);

}  // namespace weft
