// The operations that read and write the engine's slabs of keys and values.

#include <cstring>

#include "backend.h"
#include "mlx/ops.h"

namespace weft {
namespace {

using Slabs = std::span<const mx::array>;

void check_seats(Slabs slabs, int layers, const std::vector<Seat>& seats, const Heads& heads) {
  const size_t arrays = 2 * layers;
  require(!slabs.empty() && slabs.size() % arrays == 0, "Each layer needs keys and values.");
  for (size_t i = 0; i < slabs.size(); ++i) {
    const mx::array &array = slabs[i], &first = slabs[i / arrays * arrays];
    require(array.ndim() == 4 && array.dtype() == slabs[0].dtype() &&
                array.shape() == mx::Shape{first.shape(0), heads.keys, first.shape(2),
                                           i % 2 ? heads.value_size : heads.size},
            "A slab's shape or type does not fit the attention heads.");
  }
  type_of(slabs[0].dtype());
  for (const Seat& seat : seats) {
    require(seat.slab >= 0 && size_t(seat.slab) < slabs.size() / arrays, "There is no such slab.");
    const mx::array& keys = slabs[seat.slab * arrays];
    require(seat.slot >= 0 && seat.slot < keys.shape(0), "There is no such slot.");
    require(seat.position >= 0 && seat.first >= 0 && seat.first <= seat.last &&
                seat.last < 1 << 30 && seat.last - seat.first < keys.shape(2),
            "A token must attend to at least one position, and to no more than its slab holds.");
  }
}

Store store_of(const mx::array& array, int slot) {
  if (array.shape(3) > 1 && array.strides(3) != 1) {
    throw std::logic_error("The numbers of a head must lie side by side in a slab.");
  }
  const Rows columns = rows_of(array, array.strides(2));
  return {columns.from(0, slot * array.strides(0)), size_t(array.strides(1))};
}

std::vector<Token> tokens_of(Slabs slabs, int layers, const std::vector<Seat>& seats) {
  std::vector<Token> tokens;
  tokens.reserve(layers * seats.size());
  for (int layer = 0; layer < layers; ++layer) {
    for (const Seat& seat : seats) {
      const mx::array* pair = &slabs[2 * (seat.slab * layers + layer)];
      tokens.push_back({store_of(pair[0], seat.slot), store_of(pair[1], seat.slot),
                        pair[0].shape(2), seat.position, seat.first, seat.last});
    }
  }
  return tokens;
}

// `fresh` is [tokens, heads, 1, size].
void write_columns(const mx::array& fresh, const std::vector<Token>& tokens, Store Token::*store) {
  const size_t bytes = fresh.shape(3) * fresh.itemsize();
  const byte* from = bytes_of(fresh);
  for (const Token& token : tokens) {
    for (int head = 0; head < fresh.shape(1); ++head, from += bytes) {
      std::memcpy((token.*store).head(head).at(token.position % token.capacity, 0), from, bytes);
    }
  }
}

}  // namespace

mx::array Backend::attend(const mx::array& queries, const Optional& keys, const Optional& values,
                          const Arrays& slabs, std::vector<Seat> seats, float scale,
                          const Optional& sinks) const {
  const int count = seats.size();
  require(queries.ndim() == 4 && queries.shape(0) == count && queries.shape(2) == 1,
          "Queries must be [tokens, heads, 1, size].");
  require(slabs.size() >= 2 && slabs[0].ndim() == 4 && slabs[1].ndim() == 4,
          "Slabs must be [slots, heads, columns, size].");
  const Heads heads{queries.shape(1), slabs[0].shape(1), queries.shape(3), slabs[1].shape(3),
                    scale};
  require(heads.keys && heads.size && heads.queries % heads.keys == 0 && scale > 0,
          "The query heads must share the key heads evenly, and their scale must be positive.");
  check_seats(slabs, 1, seats, heads);
  type_of(queries.dtype());

  Arrays inputs = slabs;
  inputs.push_back(mx::contiguous(queries));
  const bool writes = keys || values;
  if (writes) {
    require(keys && keys->shape() == mx::Shape{count, heads.keys, 1, heads.size} && values &&
                values->shape() == mx::Shape{count, heads.keys, 1, heads.value_size},
            "Keys and values must be [tokens, heads, 1, size].");
    inputs.push_back(mx::contiguous(mx::astype(*keys, slabs[0].dtype())));
    inputs.push_back(mx::contiguous(mx::astype(*values, slabs[0].dtype())));
  }
  if (sinks) {
    require(sinks->size() == size_t(heads.queries), "Each query head needs one sink.");
    inputs.push_back(mx::contiguous(mx::astype(*sinks, mx::float32)));
  }
  auto work = [*this, seats = std::move(seats), heads, writes, held = slabs.size(),
               has_sinks = sinks.has_value()](const Arrays& in, const mx::array& out) {
    const auto tokens = tokens_of({in.data(), held}, 1, seats);
    if (writes) {
      write_columns(in[held + 1], tokens, &Token::keys);
      write_columns(in[held + 2], tokens, &Token::values);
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
  check_seats(slabs, stack->layers.size(), seats, first.heads);
  type_of(x.dtype());

  Arrays inputs = slabs;
  inputs.push_back(mx::contiguous(x));
  auto work = [*this, stack, seats = std::move(seats)](const Arrays& in, const mx::array& out) {
    const auto tokens = tokens_of({in.data(), in.size() - 1}, stack->layers.size(), seats);
    kernels_->decoder_layers(pool(), rows_of(in.back()), tokens, stack->layers,
                             stack->frequencies.data(), rows_of(out));
  };
  return defer("DecoderLayers", x.shape(), x.dtype(), std::move(inputs), std::move(work));
}

}  // namespace weft
