// Attention with a running softmax, the same for decoding, prefill and vision.
//
// Keys come in blocks that start at multiples of kBlock in the sequence, and a key out of sight
// adds exactly zero. So a query's arithmetic depends only on the positions that it sees.
#pragma once

#include "compute/key_panels.h"
#include "compute/tile.h"
#include "pool.h"
#include "scratch.h"

namespace weft::WEFT_PATH {

// Queries that share the cost of packing a block.
constexpr int kRunRows = 264;

// One thread's attention over runs: tokens of one sequence, and the query heads of one key head.
class Attention {
 public:
  Attention(const Heads& heads, Type type, int most_rows, byte* memory)
      : heads_(heads),
        type_(type),
        format_(panel_format(type)),
        sharing_(heads.queries / heads.keys),
        value_chunks_(chunks_in(heads.value_size)),
        key_panel_bytes_(chunks_in(heads.size) * square_bytes(type)),
        value_panel_bytes_(kBlockChunks * square_bytes(type)),
        queries_{nullptr, coding_for(format_), chunks_in(heads.size)},
        weights_{nullptr, coding_for(format_), kBlockChunks} {
    const auto take = [&](size_t bytes) {
      return reinterpret_cast<byte*>(uintptr_t(memory) + std::exchange(bytes_, bytes_ + bytes));
    };
    queries_.data = take(queries_.bytes(most_rows));
    weights_.data = take(weights_.bytes(kTileRows));
    keys_ = take(kBlockChunks * key_panel_bytes_);
    values_ = take(value_chunks_ * value_panel_bytes_);
    spare_ = take(max(queries_.chunks, value_chunks_) * square_bytes(type));
    sums_ = reinterpret_cast<Chunk*>(take(most_rows * value_chunks_ * sizeof(Chunk)));
    softmax_ = reinterpret_cast<Softmax*>(take(most_rows * sizeof(Softmax)));
  }

  // How much memory the constructor was to be given.
  size_t bytes() const { return ceil_div(bytes_, kCacheLine) * kCacheLine; }

  void run(Rows queries, const Token* tokens, int count, int key_head, Rows out) {
    tokens_ = tokens;
    const int rows = count * sharing_;
    const auto head_of = [&](Rows all, int row, int size) {
      return all.from(row / sharing_, (key_head * sharing_ + row % sharing_) * size);
    };
    for (int row = 0; row < rows; ++row) start(row, head_of(queries, row, heads_.size));

    const Sight sight = sight_of(0, rows);
    for (int block = sight.first / kBlock * kBlock; block <= sight.last; block += kBlock) {
      pack(block, sight, key_head);
      for (int row = 0; row < rows; row += kTileRows) add(block, row, min(kTileRows, rows - row));
    }
    for (int row = 0; row < rows; ++row) {
      finish(row, key_head * sharing_ + row % sharing_, head_of(out, row, heads_.value_size));
    }
  }

 private:
  struct Softmax {
    Floats largest;  // the same in every lane
    Floats total;    // still to be summed over the lanes
  };

  Sight sight_of(int row, int rows) const {
    Sight sight{INT32_MAX, 0};
    for (int token = row / sharing_; token <= (row + rows - 1) / sharing_; ++token) {
      sight = {min(sight.first, tokens_[token].first), max(sight.last, tokens_[token].last)};
    }
    return sight;
  }

  void start(int row, Rows query) {
    for (int index = 0; index < queries_.chunks; ++index) {
      queries_.put(row, index, load_chunk(query, 0, index, heads_.size));
    }
    for (int index = 0; index < value_chunks_; ++index) sums_[row * value_chunks_ + index] = {};
    softmax_[row] = {splat(-1e30f), Floats{}};
  }

  void pack(int block, Sight sight, int key_head) {
    const Token& token = tokens_[0];
    for (int chunk = sight.begin(block); chunk < sight.end(block); ++chunk) {
      const int position = block + chunk * kChunk;
      const auto strip = [&](const Store& store, int size) {
        prefetch(store, key_head, size, token.capacity, position + kChunk, sight.last);
        return Strip(store, key_head, size, token.capacity, position, sight, spare_);
      };
      pack_keys(strip(token.keys, heads_.size), keys_ + chunk * key_panel_bytes_);
      pack_values(strip(token.values, heads_.value_size), values_ + chunk * square_bytes(type_),
                  value_panel_bytes_);
    }
  }

  // Adds a block of keys to a tile of queries.
  void add(int block, int row, int rows) {
    const Sight sight = sight_of(row, rows);
    const int begin = sight.begin(block), end = sight.end(block);
    if (begin >= end) return;

    Chunk scores[kBlockChunks][kTileRows];
    for (int chunk = begin; chunk < end; ++chunk) {
      const Tile tile{queries_.at(row, 0), keys_ + chunk * key_panel_bytes_, queries_.chunks};
      multiply_tile(format_, rows, tile, scores[chunk]);
    }
    Floats fading[kTileRows];
    for (int r = 0; r < rows; ++r) {
      const Token& token = tokens_[(row + r) / sharing_];
      Floats largest = splat(-kInfinity);
      for (int chunk = begin; chunk < end; ++chunk) {
        Chunk& some = scores[chunk][r];
        if (token.mask.data) add_mask(some, block + chunk * kChunk, token);
        hide(some, block + chunk * kChunk, token);
        UNROLLED for (int v = 0; v < kChunkVectors; ++v) largest = max(largest, some[v]);
      }
      Softmax& softmax = softmax_[row + r];
      largest = max(softmax.largest, max_of_lanes(largest) * (heads_.scale * kLog2E));
      fading[r] = exp2(softmax.largest - largest);
      softmax.largest = largest;
    }
    for (int r = 0; r < rows; ++r) {
      Softmax& softmax = softmax_[row + r];
      const Floats scale = splat(heads_.scale * kLog2E), shift = -softmax.largest;
      const Operand to = weights_;
      Floats total = softmax.total * fading[r];
      for (int chunk = begin; chunk < end; ++chunk) {
        const Chunk weights =
            Chunk::of([&](int v) { return exp2(fma(scores[chunk][r][v], scale, shift)); });
        UNROLLED for (int v = 0; v < kChunkVectors; ++v) total += weights[v];
        to.put(r, chunk, weights);
      }
      softmax.total = total;
    }
    for (int index = 0; index < value_chunks_; ++index) {
      const byte* panel = values_ + index * value_panel_bytes_ + begin * square_bytes(type_);
      Chunk added[kTileRows];
      multiply_tile(format_, rows, Tile{weights_.at(0, begin), panel, end - begin}, added);
      for (int r = 0; r < rows; ++r) {
        Chunk& sum = sums_[(row + r) * value_chunks_ + index];
        sum = Chunk::of([&](int v) { return fma(sum[v], fading[r], added[r][v]); });
      }
    }
  }

  // A floor under the mask keeps a padding token, which sees nothing, from turning into NaN.
  void add_mask(Chunk& scores, int position, const Token& token) const {
    const Chunk mask = load_chunk(token.mask, 0, position / kChunk, token.last + 1);
    UNROLLED for (int v = 0; v < kChunkVectors; ++v) {
      scores[v] += max(splat(-1e4f), mask[v]) * (1 / heads_.scale);
    }
  }

  static void hide(Chunk& scores, int position, const Token& token) {
    if (position >= token.first && position + kChunk - 1 <= token.last) return;
    UNROLLED for (int v = 0; v < kChunkVectors; ++v) {
      const Ints positions = lane_numbers() + (position + v * kLanes);
      const Ints seen = (positions >= token.first) & (positions <= token.last);
      scores[v] = seen ? scores[v] : splat(-kInfinity);
    }
  }

  void finish(int row, int head, Rows out) const {
    Floats total = sum_of_lanes(softmax_[row].total);
    if (heads_.sinks) {
      total += exp2(min(splat(126.f), heads_.sinks[head] * kLog2E - softmax_[row].largest));
    }
    const Floats factor = 1.f / total;
    for (int index = 0; index < value_chunks_; ++index) {
      const Chunk& sum = sums_[row * value_chunks_ + index];
      const Chunk mean = Chunk::of([&](int v) { return sum[v] * factor; });
      store_chunk(out, 0, index, heads_.value_size, mean);
    }
  }

  const Heads heads_;
  const Type type_;
  const Format format_;
  const int sharing_, value_chunks_;
  const size_t key_panel_bytes_, value_panel_bytes_;
  size_t bytes_ = 0;
  Operand queries_, weights_;
  byte *keys_, *values_, *spare_;
  Chunk* sums_;
  Softmax* softmax_;
  const Token* tokens_ = nullptr;
};

inline void attend(Pool& pool, Rows queries, std::span<const Token> tokens, const Heads& heads,
                   Rows out) {
  const int count = tokens.size(), sharing = heads.queries / heads.keys;
  if (count == 0) return;
  const int longest = ceil_div(count, ceil_div(count * sharing, kRunRows));

  const Scratch edges((count + 1) * sizeof(int));
  int* starts = edges.data<int>();
  int runs = 0;
  for (int token = 0; token < count; ++token) {
    const bool joins = token && token - starts[runs - 1] < longest &&
                       tokens[token].keys.is(tokens[token - 1].keys);
    if (!joins) starts[runs++] = token;
  }
  starts[runs] = count;

  const Type type = tokens[0].keys.type();
  const size_t bytes = Attention(heads, type, longest * sharing, nullptr).bytes();
  const Scratch memory(pool.threads() * bytes);
  pool.run(heads.keys * runs, [&](int task, int thread) {
    const int first = starts[task % runs], length = starts[task % runs + 1] - first;
    Attention(heads, type, longest * sharing, memory.data() + thread * bytes)
        .run(queries.from(first), &tokens[first], length, task / runs, out.from(first));
  });
}

}  // namespace weft::WEFT_PATH
