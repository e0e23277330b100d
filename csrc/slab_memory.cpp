#include "slab_memory.h"

#include <algorithm>
#include <cstring>

namespace weft {
namespace {

byte* column_of(const mx::array& array, int slot, int head, int column) {
  const auto& strides = array.strides();
  return bytes_of(array) +
         (slot * strides[0] + head * strides[1] + column * strides[2]) * array.itemsize();
}

void copy_slot(const mx::array& target, int to, const mx::array& source, int from, int length) {
  if (!target.flags().row_contiguous || !source.flags().row_contiguous) {
    throw std::logic_error("A slab must be contiguous.");
  }
  const int to_columns = target.shape(2), from_columns = source.shape(2);
  for (int position = length - std::min({length, to_columns, from_columns}); position < length;) {
    const int to_column = position % to_columns, from_column = position % from_columns;
    const int count =
        std::min({length - position, to_columns - to_column, from_columns - from_column});
    for (int head = 0; head < target.shape(1); ++head) {
      std::memmove(column_of(target, to, head, to_column),
                   column_of(source, from, head, from_column),
                   target.itemsize() * target.shape(3) * count);
    }
    position += count;
  }
}

}  // namespace

mx::array copy_slots(const Arrays& targets, const Arrays& sources,
                     std::vector<std::pair<int, int>> slots, int length) {
  require(targets.size() == sources.size() && length >= 0, "Each target needs a source.");
  for (size_t i = 0; i < targets.size(); ++i) {
    const mx::array &target = targets[i], &source = sources[i];
    require(target.ndim() == 4 && source.ndim() == 4 && target.dtype() == source.dtype() &&
                target.shape(1) == source.shape(1) && target.shape(3) == source.shape(3),
            "Slabs must be [slots, heads, columns, size], and agree in their heads and types.");
    for (auto [to, from] : slots) {
      require(to >= 0 && to < target.shape(0) && from >= 0 && from < source.shape(0),
              "There is no such slot.");
    }
  }
  Arrays inputs = targets;
  inputs.insert(inputs.end(), sources.begin(), sources.end());
  return defer("CopySlots", {}, mx::bool_, std::move(inputs),
               [slots = std::move(slots), length](const Arrays& in, mx::array done) {
                 const size_t count = in.size() / 2;
                 for (size_t i = 0; i < count; ++i) {
                   for (auto [to, from] : slots) copy_slot(in[i], to, in[count + i], from, length);
                 }
                 *done.data<bool>() = true;
               });
}

}  // namespace weft
