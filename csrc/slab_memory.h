// Moving sequences between slabs.
#pragma once

#include "primitive.h"

namespace weft {

// For each pair of arrays [slots, heads, columns, size] and each (target, source) pair of slots,
// copies in place as many of the latest positions below `length` as both have columns for.
// The result says nothing. As with attention, the caller must queue it at once.
mx::array copy_slots(const Arrays& targets, const Arrays& sources,
                     std::vector<std::pair<int, int>> slots, int length);

}  // namespace weft
