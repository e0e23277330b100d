#include "backend.h"

#include <cstring>

#include "mlx/ops.h"
#include "scratch.h"

namespace weft {

// clang-format off
namespace avx512 { extern const Kernels kernels; }
namespace avx2 { extern const Kernels kernels; }
namespace portable { extern const Kernels kernels; }
// clang-format on

namespace {

std::vector<std::pair<std::string, const Kernels*>> paths() {
  std::vector<std::pair<std::string, const Kernels*>> found;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni")) {
    found.emplace_back("avx512", &avx512::kernels);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    found.emplace_back("avx2", &avx2::kernels);
  }
#endif
  found.emplace_back("portable", &portable::kernels);
  return found;
}

// Rows of `width` numbers, in the type that MLX would give their product with `weights`.
mx::array input_rows(const mx::array& x, int width, std::optional<Type> weights = {}) {
  require(x.ndim() && x.shape(-1) == width, "The input's last axis does not fit the weights.");
  const auto dtype = weights ? mx::promote_types(x.dtype(), dtype_of(*weights)) : x.dtype();
  type_of(dtype);
  return mx::contiguous(mx::astype(x, dtype));
}

mx::Shape with_width(mx::Shape shape, int width) {
  shape.back() = width;
  return shape;
}

mx::array logit_rows(const mx::array& logits) {
  require(logits.ndim() == 2 && logits.shape(1), "Logits must be [rows, vocabulary].");
  return input_rows(logits, logits.shape(1));
}

}  // namespace

std::vector<std::string> supported_paths() {
  std::vector<std::string> names;
  for (const auto& [name, kernels] : paths()) names.push_back(name);
  return names;
}

Backend::Backend(const std::string& path, int threads) : kernels_(nullptr), threads_(threads) {
  for (const auto& [name, kernels] : paths()) {
    if (name == path) kernels_ = kernels;
  }
  require(kernels_, "This CPU cannot run that path.");
  require(threads > 0, "The kernels need at least one thread.");
}

mx::array Backend::linear(const mx::array& x, Shared<PackedMatrix> matrix) const {
  const auto input = input_rows(x, matrix->inputs, matrix->type);
  return defer("Linear", with_width(x.shape(), matrix->outputs), input.dtype(), {input},
               [*this, matrix](const Arrays& in, const mx::array& out) {
                 kernels_->linear(pool(), rows_of(in[0]), row_count(out), *matrix, rows_of(out));
               });
}

mx::array Backend::rows(const mx::array& indices, Shared<PackedMatrix> matrix) const {
  require(mx::issubdtype(indices.dtype(), mx::integer), "Indices must be whole numbers.");
  mx::Shape shape = indices.shape();
  shape.push_back(matrix->inputs);
  return defer("Rows", shape, dtype_of(matrix->type),
               {mx::contiguous(mx::astype(indices, mx::int32))},
               [*this, matrix](const Arrays& in, const mx::array& out) {
                 pool().run(row_count(out), [&](int row, int) {
                   int index = in[0].data<int32_t>()[row];
                   if (index < 0) index += matrix->outputs;
                   byte* to = rows_of(out).at(row, 0);
                   if (index >= 0 && index < matrix->outputs) return matrix->read_row(index, to);
                   std::memset(to, 0xff, matrix->inputs * out.itemsize());  // NaN in every type
                 });
               });
}

mx::array Backend::norm(const mx::array& x, Shared<PackedNorm> norm) const {
  return defer("Norm", x.shape(), x.dtype(), {input_rows(x, norm->size)},
               [*this, norm](const Arrays& in, const mx::array& out) {
                 kernels_->norm(pool(), rows_of(in[0]), row_count(out), *norm, rows_of(out));
               });
}

mx::array Backend::activate(const mx::array& x, Activation activation) const {
  type_of(x.dtype());
  return defer("Activate", x.shape(), x.dtype(), {mx::contiguous(x)},
               [*this, activation](const Arrays& in, const mx::array& out) {
                 kernels_->activate(pool(), rows_of(in[0], 1), out.size(), activation,
                                    rows_of(out, 1));
               });
}

mx::array Backend::mlp(const mx::array& x, Shared<PackedMlp> mlp) const {
  const auto input = input_rows(x, mlp->up->inputs, mlp->up->type);
  return defer("Mlp", with_width(x.shape(), mlp->down->outputs), input.dtype(), {input},
               [*this, mlp](const Arrays& in, const mx::array& out) {
                 kernels_->mlp(pool(), rows_of(in[0]), row_count(out), *mlp, rows_of(out));
               });
}

mx::array Backend::encoder_layer(const mx::array& x, Shared<PackedLayer> layer) const {
  require(x.ndim() == 3, "An encoder layer takes [sequences, tokens, width].");
  const auto input = input_rows(x, layer->query->inputs, layer->query->type);
  return defer("EncoderLayer", x.shape(), input.dtype(), {input},
               [*this, layer](const Arrays& in, const mx::array& out) {
                 const int length = out.shape(1);
                 for (int row = 0; row < row_count(out); row += length) {
                   kernels_->encoder_layer(pool(), rows_of(in[0]).from(row), length, *layer,
                                           rows_of(out).from(row));
                 }
               });
}

mx::array Backend::attend_all(const mx::array& queries, const mx::array& keys,
                              const mx::array& values, float scale, const Optional& mask) const {
  require(queries.ndim() == 4 && keys.ndim() == 4 && values.ndim() == 4 && keys.size() &&
              keys.shape(0) == queries.shape(0) && keys.shape(3) == queries.shape(3) &&
              queries.shape(2) % keys.shape(2) == 0 && scale > 0 &&
              values.shape() == with_width(keys.shape(), values.shape(3)),
          "These queries, keys and values do not fit together.");
  const Heads heads{queries.shape(2), keys.shape(2), keys.shape(3), values.shape(3), scale};
  const int length = queries.shape(1), columns = keys.shape(1);
  const auto dtype = mx::result_type(queries, keys, values);
  Arrays inputs;
  for (const auto& x : {queries, keys, values})
    inputs.push_back(input_rows(x, x.shape(3), type_of(dtype)));
  if (mask) {
    inputs.push_back(
        input_rows(mx::broadcast_to(*mask, {keys.shape(0), length, columns}), columns));
  }
  auto work = [*this, heads, length, columns](const Arrays& in, const mx::array& out) {
    const auto rows = [](const mx::array& x) { return rows_of(x, x.shape(2) * x.shape(3)); };
    std::vector<Token> tokens(out.shape(0) * length);
    for (size_t row = 0; row < tokens.size(); ++row) {
      const auto store = [&](const mx::array& x) {
        return Store{{rows(x).from(row / length * columns), size_t(x.shape(3))}};
      };
      tokens[row] = {store(in[1]), store(in[2]), columns, 0, 0, columns - 1};
      if (in.size() > 3) tokens[row].mask = rows_of(in[3]).from(row);
    }
    kernels_->attend(pool(), rows(in[0]), tokens, heads, rows(out));
  };
  return defer("AttendAll", with_width(queries.shape(), heads.value_size), dtype, inputs, work);
}

mx::array Backend::choose(const mx::array& logits, const mx::array& settings,
                          const Optional& allowed) const {
  Arrays inputs{logit_rows(logits), mx::contiguous(mx::astype(settings, mx::float32))};
  const int rows = logits.shape(0), size = logits.shape(1), words = ceil_div(size, 32);
  require(settings.shape() == mx::Shape{rows, 5}, "Each row of logits needs five settings.");
  if (allowed) {
    require(allowed->shape() == mx::Shape{rows, words} && allowed->dtype() == mx::uint32,
            "Each row of logits needs a bit for each token, in uint32.");
    inputs.push_back(mx::contiguous(*allowed));
  }
  return defer("Choose", {rows}, mx::int32, inputs,
               [*this, rows, size, words](const Arrays& in, mx::array out) {
                 const ScratchRows memory(threads_, size, Type::float32);
                 pool().run(rows, [&](size_t row, int thread) {
                   const auto* bits =
                       in.size() > 2 ? in[2].data<uint32_t>() + row * words : nullptr;
                   out.data<int32_t>()[row] =
                       kernels_->choose(rows_of(in[0]).from(row), size, in[1].data<Sampling>()[row],
                                        bits, memory.at(thread, 0));
                 });
               });
}

mx::array Backend::log_sum_exp(const mx::array& logits) const {
  const auto input = logit_rows(logits);
  return defer("LogSumExp", {logits.shape(0), 1}, mx::float32, {input},
               [*this](const Arrays& in, mx::array out) {
                 pool().run(out.size(), [&](int row, int) {
                   out.data<float>()[row] =
                       kernels_->log_sum_exp(rows_of(in[0]).from(row), in[0].shape(1));
                 });
               });
}

}  // namespace weft
