#include "weights.h"

#include <cstring>

#include "mlx/ops.h"
#include "scratch.h"

namespace weft {
namespace {

mx::array evaluated(const mx::array& array) {
  mx::array whole = mx::contiguous(array);
  whole.eval();
  return whole;
}

// The bytes that one output has in a line of its panel.
size_t cell_bytes(Format format) { return format == Format::float16 ? 2 : 4; }

// Copies `bytes` from cells that are `from_step` apart to cells that are `to_step` apart.
template <size_t Cell>
void copy_cells(const byte* from, size_t from_step, byte* to, size_t to_step, size_t bytes) {
  for (; bytes >= Cell; bytes -= Cell, from += from_step, to += to_step)
    std::memcpy(to, from, Cell);
  if (bytes) std::memcpy(to, from, bytes);
}

void copy_cells(size_t cell, auto... arguments) {
  cell == 2 ? copy_cells<2>(arguments...) : copy_cells<4>(arguments...);
}

// Where a quantized weight is, from the start of its output's first cell in its group.
struct Spot {
  size_t offset;
  int shift;
};

Spot spot_of(Format format, unsigned input) {
  if (format == Format::int8) return {input / 4 * 4 * kChunk + input % 4, 0};
  return {input / 8 * 4 * kChunk + input % 4, int(input & 4)};
}

// MLX packs numbers into one stream of bits, lowest first.
unsigned read_bits(const byte* stream, size_t index, int bits) {
  const size_t first = index * bits;
  unsigned value = unsigned(stream[first / 8]);
  if (first % 8 + bits > 8) value |= unsigned(stream[first / 8 + 1]) << 8;
  return value >> first % 8 & ((1u << bits) - 1);
}

template <class Visit>
void with_number_type(Type type, Visit visit) {
  if (type == Type::bfloat16) return visit(mx::bfloat16_t());
  type == Type::float16 ? visit(mx::float16_t()) : visit(float());
}

}  // namespace

bool same_input(const Matrix& a, const Matrix& b) {
  return a.inputs == b.inputs && (a.format == b.format || (a.group && b.group));
}

std::vector<float> padded_floats(const Optional& array, int size, float otherwise) {
  std::vector<float> numbers(size, otherwise);
  if (array) {
    require(array->size() == size_t(size), "A bias or a norm's weight has the wrong size.");
    const mx::array floats = evaluated(mx::astype(*array, mx::float32));
    numbers.assign(floats.data<float>(), floats.data<float>() + size);
  }
  numbers.resize(chunks_in(size) * kChunk);
  return numbers;
}

PackedMatrix::PackedMatrix(Arena* arena, const mx::array& weight, const Optional& bias) : Matrix{} {
  require(weight.ndim() == 2 && weight.size(), "A weight matrix must have rows and columns.");
  outputs = weight.shape(0);
  inputs = weight.shape(1);
  type = type_of(weight.dtype());
  format = type == Type::bfloat16  ? Format::bfloat16
           : type == Type::float16 ? Format::float16
                                   : Format::float32;
  byte* memory = allocate(*arena, bias);
  const mx::array source = evaluated(weight);
  const size_t cell = cell_bytes(format), row_bytes = inputs * size_of(type);
  for (int output = 0; output < outputs; ++output) {
    byte* to = memory + output / kChunk * panel_bytes() + output % kChunk * cell;
    copy_cells(cell, bytes_of(source) + output * row_bytes, cell, to, kChunk * cell, row_bytes);
  }
}

PackedMatrix::PackedMatrix(Arena* arena, const mx::array& weight, const mx::array& scales,
                           const mx::array& offsets, int bits, const Optional& bias)
    : Matrix{} {
  require(weight.ndim() == 2 && weight.size() && weight.dtype() == mx::uint32 && bits >= 1 &&
              bits <= 8 && scales.ndim() == 2 && scales.size() &&
              scales.shape(0) == weight.shape(0) && offsets.shape() == scales.shape() &&
              offsets.dtype() == scales.dtype(),
          "These are not the weights, scales and offsets of one quantized matrix.");
  const int groups = scales.shape(1);
  outputs = weight.shape(0);
  inputs = weight.shape(1) * 32 / bits;
  group = inputs / groups;
  require(group * groups == inputs && group % kChunk == 0, "Groups must be multiples of 32.");
  type = type_of(scales.dtype());
  format = bits <= 4 ? Format::int4 : Format::int8;

  byte* memory = allocate(*arena, bias);
  const Arrays source{evaluated(weight), evaluated(scales), evaluated(offsets)};
  const size_t number = size_of(type);
  for (size_t output = 0; output < size_t(outputs); ++output) {
    const size_t lane = output % kChunk;
    for (int index = 0; index < groups; ++index) {
      byte* header = memory + output / kChunk * panel_bytes() + index * (panel_bytes() / groups);
      const size_t which = output * groups + index;
      std::memcpy(header + lane * number, bytes_of(source[1]) + which * number, number);
      std::memcpy(header + (kChunk + lane) * number, bytes_of(source[2]) + which * number, number);
      const byte* stream = bytes_of(source[0]) + output * weight.shape(1) * 4;
      byte* cells = header + header_bytes() + 4 * lane;
      if (bits == 8) {
        copy_cells<4>(stream + index * group, 4, cells, 4 * kChunk, group);
        continue;
      }
      for (int input = 0; input < group; ++input) {
        const Spot spot = spot_of(format, input);
        cells[spot.offset] |= byte(read_bits(stream, index * group + input, bits) << spot.shift);
      }
    }
  }
}

byte* PackedMatrix::allocate(Arena& arena, const Optional& given_bias) {
  if (given_bias) {
    bias_ = padded_floats(given_bias, outputs, 0);
    bias = bias_.data();
  }
  storage = arena.take(panel_count() * panel_bytes());
  byte* memory = align_to_line(bytes_of(storage));
  panels = memory;
  return memory;
}

void PackedMatrix::read_row(int output, byte* to) const {
  const byte* start = panel(output / kChunk);
  const size_t lane = output % kChunk, cell = cell_bytes(format);
  if (!group) {
    return copy_cells(cell, start + lane * cell, kChunk * cell, to, cell, inputs * size_of(type));
  }
  with_number_type(type, [&]<class Number>(Number) {
    const int groups = inputs / group, mask = format == Format::int4 ? 15 : 255;
    for (int input = 0; input < inputs; ++input) {
      const byte* header = start + input / group * (panel_bytes() / groups);
      const auto* numbers = reinterpret_cast<const Number*>(header);
      const Spot spot = spot_of(format, input % group);
      const int level = int(header[header_bytes() + 4 * lane + spot.offset]) >> spot.shift & mask;
      reinterpret_cast<Number*>(to)[input] =
          Number(float(numbers[lane]) * level + float(numbers[kChunk + lane]));
    }
  });
}

PackedNorm::PackedNorm(int size, const Optional& weight, const Optional& bias, float epsilon,
                       bool centered)
    : Norm{nullptr, nullptr, size, epsilon, centered} {
  require(size > 0, "A norm must have a size.");
  weight_ = padded_floats(weight, size, 1);
  bias_ = padded_floats(bias, size, 0);
  this->weight = weight_.data();
  this->bias = bias_.data();
}

PackedMlp::PackedMlp(Shared<PackedMatrix> gate, Shared<PackedMatrix> up, Shared<PackedMatrix> down,
                     Activation activation)
    : Mlp{gate.get(), up.get(), down.get(), activation}, parts_{gate, up, down} {
  require(down->inputs == up->outputs &&
              (!gate || (same_input(*gate, *up) && gate->outputs == up->outputs)),
          "The matrices of this MLP do not fit together.");
}

PackedLayer::PackedLayer(Shared<PackedNorm> attention_norm, Shared<PackedMatrix> query,
                         Shared<PackedMatrix> key, Shared<PackedMatrix> value,
                         Shared<PackedMatrix> output, Shared<PackedNorm> mlp_norm,
                         Shared<PackedMlp> mlp, int query_heads, float scale)
    : Layer{attention_norm.get(), mlp_norm.get(), query.get(), key.get(),
            value.get(),          output.get(),   *mlp,        {}},
      parts_{attention_norm, query, key, value, output, mlp_norm, mlp} {
  require(query_heads > 0 && query->outputs % query_heads == 0 && scale > 0,
          "The queries do not split into so many heads, or their scale is not positive.");
  const int width = query->inputs, size = query->outputs / query_heads;
  heads = {query_heads, key->outputs / size, size, size, scale};
  require(same_input(*query, *key) && same_input(*query, *value) && key->outputs % size == 0 &&
              query_heads % heads.keys == 0 && value->outputs == key->outputs &&
              output->inputs == query->outputs && output->outputs == width &&
              attention_norm->size == width && mlp_norm->size == width &&
              mlp->up->inputs == width && mlp->down->outputs == width,
          "The parts of this layer do not fit together.");
}

PackedStack::PackedStack(std::vector<Shared<PackedLayer>> parts, const mx::array& frequencies)
    : parts_(std::move(parts)) {
  require(!parts_.empty(), "A stack needs a layer.");
  const Layer& first = *parts_[0];
  for (const auto& layer : parts_) {
    require(layer->query->inputs == first.query->inputs && layer->heads.size == first.heads.size &&
                layer->heads.keys == first.heads.keys && first.heads.size % 2 == 0,
            "The layers of a stack must have one shape, and heads of an even size.");
    layers.push_back(*layer);
  }
  this->frequencies = padded_floats(frequencies, first.heads.size / 2, 0);
}

}  // namespace weft
