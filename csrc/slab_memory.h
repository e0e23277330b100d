// Making slabs, and moving sequences between them.
#pragma once

#include "primitive.h"

namespace weft {

// An array whose memory holds anything. Its pages cost nothing until they are written.
mx::array unwritten(const std::vector<int>& shape, mx::Dtype dtype);

// For each pair of arrays [slots, heads, columns, size] and each (target, source) pair of slots,
// copies in place as many of the latest positions below `length` as both have columns for.
// The result says nothing. As with attention, the caller must queue it at once.
mx::array copy_slots(const Arrays& targets, const Arrays& sources,
                     std::vector<std::pair<int, int>> slots, int length);

}  // namespace weft
