// The operations that attend over the engine's slabs of keys and values, and write to them.

#include "backend.h"
#include "mlx/ops.h"

namespace weft {
namespace {

// Finds its way in the flat list of all slabs' arrays.
class Slabs {
 public:
  Slabs(std::span<const mx::array> arrays, int layers)
      : arrays_(arrays),
        layers_(layers),
        parts_(!arrays.empty() && arrays[0].dtype() == mx::uint32 ? 3 : 1) {}

  // The heads of the keys and values, if all arrays agree on them.
  Heads checked_heads() const {
    const size_t in_slab = 2 * parts_ * layers_;
    require(!arrays_.empty() && arrays_.size() % in_slab == 0, "Each layer needs keys and values.");
    for (size_t i = 0; i < arrays_.size(); ++i) {
      const mx::array &array = arrays_[i], &of_slab = arrays_[i / in_slab * in_slab];
      const mx::array& of_part = arrays_[i % (2 * parts_)];
      require(array.ndim() == 4 && array.size() && array.shape(0) == of_slab.shape(0) &&
                  array.shape(1) == arrays_[0].shape(1) && array.shape(2) == of_slab.shape(2) &&
                  array.shape(3) == of_part.shape(3) &&
                  array.dtype() == arrays_[i % parts_].dtype(),
              "Slabs must be [slots, heads, columns, size], and agree in their heads and types.");
    }
    type_of(arrays_[parts_ - 1].dtype());
    for (const auto* part : {&arrays_[0], &arrays_[parts_]}) {
      require(
          parts_ == 1 || (size_in(part) % (part[1].shape(3) * kChunk) == 0 &&
                          part[1].shape() == part[2].shape() && part[1].dtype() == part[2].dtype()),
          "A quantized slab needs a scale and an offset for each group of a multiple of 32.");
    }
    return {0, arrays_[0].shape(1), size_in(&arrays_[0]), size_in(&arrays_[parts_]), 0};
  }

  void check(const std::vector<Seat>& seats) const {
    const int count = arrays_.size() / (2 * parts_ * layers_);
    for (const Seat& seat : seats) {
      require(seat.slab >= 0 && seat.slab < count, "There is no such slab.");
      const mx::array& keys = *keys_of(seat.slab, 0);
      require(seat.slot >= 0 && seat.slot < keys.shape(0), "There is no such slot.");
      require(seat.position >= 0 && seat.first >= 0 && seat.first <= seat.last &&
                  seat.last < 1 << 30 && seat.last - seat.first < keys.shape(2),
              "A token must attend to at least one position, and to no more than its slab holds.");
    }
  }

  // All tokens for the first layer, then for the second, and so on. Needs the arrays' memory.
  std::vector<Token> tokens(const std::vector<Seat>& seats) const {
    std::vector<Token> all;
    all.reserve(layers_ * seats.size());
    for (int layer = 0; layer < layers_; ++layer) {
      for (const Seat& seat : seats) {
        const mx::array* keys = keys_of(seat.slab, layer);
        all.push_back({store_of(keys, seat.slot), store_of(keys + parts_, seat.slot),
                       keys->shape(2), seat.position, seat.first, seat.last});
      }
    }
    return all;
  }

 private:
  const mx::array* keys_of(int slab, int layer) const {
    return &arrays_[2 * parts_ * (slab * layers_ + layer)];
  }

  int size_in(const mx::array* part) const { return part->shape(3) * (parts_ == 3 ? 4 : 1); }

  Store store_of(const mx::array* part, int slot) const {
    if (parts_ == 1) return {columns_of(*part, slot)};
    return {columns_of(*part, slot), size_in(part) / part[1].shape(3), columns_of(part[1], slot),
            columns_of(part[2], slot)};
  }

  static Columns columns_of(const mx::array& array, int slot) {
    if (array.shape(3) > 1 && array.strides(3) != 1) {
      throw std::logic_error("The numbers of a head must lie side by side in a slab.");
    }
    const Type type = array.dtype() == mx::uint32 ? Type::float32 : type_of(array.dtype());
    const Rows all{bytes_of(array), type, size_t(array.strides(2))};
    return {all.from(0, slot * array.strides(0)), size_t(array.strides(1))};
  }

  std::span<const mx::array> arrays_;
  int layers_, parts_;
};

}  // namespace

mx::array Backend::attend(const mx::array& queries, const Optional& keys, const Optional& values,
                          const Arrays& slabs, std::vector<Seat> seats, float scale,
                          const Optional& sinks) const {
  const int count = seats.size();
  Heads heads = Slabs(slabs, 1).checked_heads();
  Slabs(slabs, 1).check(seats);
  require(
      queries.ndim() == 4 && queries.shape() == mx::Shape{count, queries.shape(1), 1, heads.size},
      "Queries must be [tokens, heads, 1, size].");
  heads.queries = queries.shape(1);
  heads.scale = scale;
  require(heads.queries % heads.keys == 0 && scale > 0,
          "The query heads must share the key heads evenly, and their scale must be positive.");
  type_of(queries.dtype());

  Arrays inputs = slabs;
  inputs.push_back(mx::contiguous(queries));
  const bool writes = keys || values;
  if (writes) {
    require(keys && keys->shape() == mx::Shape{count, heads.keys, 1, heads.size} && values &&
                values->shape() == mx::Shape{count, heads.keys, 1, heads.value_size},
            "Keys and values must be [tokens, heads, 1, size].");
    inputs.push_back(mx::contiguous(mx::astype(*keys, queries.dtype())));
    inputs.push_back(mx::contiguous(mx::astype(*values, queries.dtype())));
  }
  if (sinks) {
    require(sinks->size() == size_t(heads.queries), "Each query head needs one sink.");
    inputs.push_back(mx::contiguous(mx::astype(*sinks, mx::float32)));
  }
  auto work = [*this, seats = std::move(seats), heads, writes, held = slabs.size(),
               has_sinks = sinks.has_value()](const Arrays& in, const mx::array& out) {
    const auto tokens = Slabs({in.data(), held}, 1).tokens(seats);
    if (writes) {
      kernels_->remember(pool(), rows_of(in[held + 1], heads.keys * heads.size),
                         rows_of(in[held + 2], heads.keys * heads.value_size), tokens, heads);
    }
    Heads all = heads;
    if (has_sinks) all.sinks = in.back().data<float>();
    kernels_->attend(pool(), rows_of(in[held], all.queries * all.size), tokens, all,
                     rows_of(out, all.queries * all.value_size));
  };
  return defer("Attend", {count, heads.queries, 1, heads.value_size}, queries.dtype(),
               std::move(inputs), std::move(work));
}

mx::array Backend::decode(const mx::array& x, Shared<PackedStack> stack, const Arrays& slabs,
                          std::vector<Seat> seats) const {
  const Layer& first = stack->layers[0];
  require(x.ndim() && x.shape(-1) == first.query->inputs && size_t(row_count(x)) == seats.size(),
          "Each token needs one row, as wide as the layers.");
  const Slabs given(slabs, stack->layers.size());
  const Heads heads = given.checked_heads();
  require(heads.keys == first.heads.keys && heads.size == first.heads.size &&
              heads.value_size == first.heads.value_size,
          "The slabs' heads are not those of the layers.");
  given.check(seats);
  type_of(x.dtype());

  Arrays inputs = slabs;
  inputs.push_back(mx::contiguous(x));
  auto work = [*this, stack, seats = std::move(seats)](const Arrays& in, const mx::array& out) {
    const auto tokens = Slabs({in.data(), in.size() - 1}, stack->layers.size()).tokens(seats);
    kernels_->decoder_layers(pool(), rows_of(in.back()), tokens, stack->layers,
                             stack->frequencies.data(), rows_of(out));
  };
  return defer("DecoderLayers", x.shape(), x.dtype(), std::move(inputs), std::move(work));
}

}  // namespace weft
