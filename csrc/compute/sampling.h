// Drawing a token from a row of logits, without sorting them.
#pragma once

#include "compute/vectors.h"

namespace weft::WEFT_PATH {

struct Logits {
  Rows row;
  int size;
  const uint32_t* allowed;

  // Forbidden tokens, and lanes past the end, are minus infinity.
  Floats at(int token) const {
    Floats x = load(row.at(0, token), row.type, size - token);
    if (size - token < kLanes) x = lane_numbers() < size - token ? x : splat(-kInfinity);
    if (!allowed) return x;
    const Words bits = splat(allowed[token / 32] >> token % 32) >> Words(lane_numbers());
    return (bits & 1) != 0 ? x : splat(-kInfinity);
  }
};

struct Best {
  float logit;
  int token;  // -1 if the logits cannot be used
};

inline Best find_best(const Logits& logits) {
  Floats largest = splat(-kInfinity);
  Ints where{}, broken{};
  for (int token = 0; token < logits.size; token += kLanes) {
    const Floats x = logits.at(token);
    where = x > largest ? token - Ints{} : where;
    broken |= x != x;
    largest = max(x, largest);
  }
  Best best{max_of_lanes(largest)[0], logits.size};
  for (int lane = 0; lane < kLanes; ++lane) {
    if (broken[lane] || __builtin_isinf(best.logit)) return {best.logit, -1};
    if (largest[lane] == best.logit) best.token = min(best.token, where[lane] + lane);
  }
  return best;
}

// Weights between 0 and 1, padded with zeros to whole vectors.
struct Weights {
  Floats* vectors;
  int count;

  // The sum of measure(weight) over the weights from `cut` up.
  template <class Measure>
  double above(float cut, Measure measure) const {
    double total = 0;
    for (int start = 0; start < count; start += 64) {
      Floats sum{};
      for (int v = start; v < min(count, start + 64); ++v) {
        sum += vectors[v] >= cut ? measure(vectors[v]) : Floats{};
      }
      total += sum_of_lanes(sum)[0];
    }
    return total;
  }

  // The highest cut, from `lowest` up, above which the measure still reaches `goal`. Positive
  // floats are ordered as their bits are, so this is a bisection of whole numbers.
  template <class Measure>
  float cut(float lowest, double goal, Measure measure) const {
    uint32_t low = __builtin_bit_cast(uint32_t, lowest), high = __builtin_bit_cast(uint32_t, 1.f);
    while (low < high) {
      const uint32_t middle = high - (high - low) / 2;
      if (above(__builtin_bit_cast(float, middle), measure) >= goal) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return __builtin_bit_cast(float, low);
  }
};

inline int choose(Rows row, int size, const Sampling& sampling, const uint32_t* allowed,
                  byte* memory) {
  const Logits logits{row, size, allowed};
  const Best best = find_best(logits);
  if (best.token < 0 || sampling.temperature == 0) return best.token;

  const Weights weights{reinterpret_cast<Floats*>(memory), ceil_div(size, kLanes)};
  for (int v = 0; v < weights.count; ++v) {
    weights.vectors[v] = exp2((logits.at(v * kLanes) - best.logit) / sampling.temperature * kLog2E);
  }
  const auto one = [](Floats) { return splat(1.f); };
  const auto mass = [](Floats weight) { return weight; };
  float cut = __FLT_MIN__;
  if (sampling.top_k > 0) cut = weights.cut(cut, sampling.top_k, one);
  if (sampling.top_p < 1) cut = weights.cut(cut, sampling.top_p * weights.above(cut, mass), mass);
  if (sampling.min_p > cut) cut = sampling.min_p;

  // Skip whole stretches, then walk. If rounding leaves a little over, the last token takes it.
  double left = sampling.uniform * weights.above(cut, mass);
  int chosen = best.token;
  for (int start = 0; start < weights.count; start += 64) {
    const Weights stretch{weights.vectors + start, min(64, weights.count - start)};
    const double sum = stretch.above(cut, mass);
    if (sum < left) {
      left -= sum;
      continue;
    }
    for (int i = 0; i < stretch.count * kLanes; ++i) {
      const float weight = stretch.vectors[i / kLanes][i % kLanes];
      if (weight < cut) continue;
      chosen = start * kLanes + i;
      if ((left -= weight) <= 0) break;
    }
    if (sum > 0) break;
  }
  return chosen;
}

inline float log_sum_exp(Rows row, int size) {
  const Logits logits{row, size, nullptr};
  const float best = find_best(logits).logit;
  Floats sum{};
  for (int token = 0; token < size; token += kLanes) {
    sum += exp2((logits.at(token) - best) * kLog2E);
  }
  return best + __builtin_logf(sum_of_lanes(sum)[0]);
}

}  // namespace weft::WEFT_PATH
