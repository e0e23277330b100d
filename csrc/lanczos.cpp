#include "lanczos.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <numbers>
#include <numeric>
#include <vector>

#if defined(__x86_64__) && defined(__GLIBC__)
#define WEFT_ANY_X86 __attribute__((target_clones("avx2", "default")))
#else
#define WEFT_ANY_X86
#endif

namespace weft {
namespace resizing {

constexpr int kLobes = 3;
constexpr int kFractionBits = 22;
constexpr int kLanes = 8;  // pixels that are mixed at once

// A new line is a weighted sum of the old lines from `first` on.
struct Mix {
  int first;
  std::vector<int32_t> weights;
};

double sinc(double x) {
  return x == 0 ? 1 : std::sin(x * std::numbers::pi) / (x * std::numbers::pi);
}

std::vector<Mix> mixes(int before, int after) {
  const double step = double(before) / after, stretch = std::max(step, 1.0);
  std::vector<Mix> all(after);
  std::vector<double> weights;
  for (int line = 0; line < after; line++) {
    const double centre = (line + 0.5) * step;
    const int first = all[line].first = std::max(int(centre - kLobes * stretch + 0.5), 0);
    const int end = std::min(int(centre + kLobes * stretch + 0.5), before);
    weights.clear();
    for (int old = first; old < end; old++) {
      const double x = (old - centre + 0.5) * (1 / stretch);
      weights.push_back(std::abs(x) < kLobes ? sinc(x) * sinc(x / kLobes) : 0);
    }
    const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
    for (double weight : weights)
      all[line].weights.push_back(std::lround(weight / total * (1 << kFractionBits)));
  }
  return all;
}

// Old line i starts at lines[i * stride]. Reads and writes `runs` times kLanes pixels.
WEFT_ANY_X86 void blend(const Mix& mix, const uint32_t* lines, size_t stride, int runs,
                        uint32_t* out) {
  using Run = int32_t __attribute__((vector_size(4 * kLanes)));
  const Run zero{}, full = zero + 255, half = zero + (1 << (kFractionBits - 1));
  for (int run = 0; run < runs; run++, lines += kLanes, out += kLanes) {
    Run sums[3] = {half, half, half}, pixels;
    const uint32_t* line = lines + mix.first * stride;
    for (int32_t weight : mix.weights) {
      std::memcpy(&pixels, line, sizeof pixels);
      sums[0] += weight * (pixels & 255);
      sums[1] += weight * (pixels >> 8 & 255);
      sums[2] += weight * (pixels >> 16 & 255);
      line += stride;
    }
    pixels = zero;
#pragma GCC unroll 3
    for (int channel = 0; channel < 3; channel++) {
      Run level = sums[channel] >> kFractionBits;
      level &= ~(level >> 31);        // at least 0
      level |= (full - level) >> 31;  // all ones if above 255
      pixels |= (level & 255) << 8 * channel;
    }
    std::memcpy(out, &pixels, sizeof pixels);
  }
}

// Copies a square of kLanes by kLanes pixels onto its side.
void turn(const uint32_t* from, size_t from_stride, uint32_t* to, size_t to_stride) {
  using Four = uint32_t __attribute__((vector_size(16)));
  for (int y = 0; y < kLanes; y += 4)
    for (int x = 0; x < kLanes; x += 4) {
      Four a, b, c, d;
      const uint32_t* corner = from + y * from_stride + x;
      std::memcpy(&a, corner, 16), std::memcpy(&b, corner + from_stride, 16);
      std::memcpy(&c, corner + 2 * from_stride, 16), std::memcpy(&d, corner + 3 * from_stride, 16);
      const Four e{a[0], b[0], a[1], b[1]}, f{a[2], b[2], a[3], b[3]};
      const Four g{c[0], d[0], c[1], d[1]}, h{c[2], d[2], c[3], d[3]};
      a = Four{e[0], e[1], g[0], g[1]}, b = Four{e[2], e[3], g[2], g[3]};
      c = Four{f[0], f[1], h[0], h[1]}, d = Four{f[2], f[3], h[2], h[3]};
      uint32_t* target = to + x * to_stride + y;
      std::memcpy(target, &a, 16), std::memcpy(target + to_stride, &b, 16);
      std::memcpy(target + 2 * to_stride, &c, 16), std::memcpy(target + 3 * to_stride, &d, 16);
    }
}

int runs_in(int pixels) { return (pixels + kLanes - 1) / kLanes; }

// A spare run keeps the rows of one mix from falling into the same cache set.
size_t stride_for(int width) { return size_t(runs_in(width) + 1) * kLanes; }

// Writes a picture's row, and up to a run of padding after it.
using RowSource = std::function<void(int y, uint32_t* out)>;

// Resizes across at once, and down only when a row is asked for.
RowSource resized(const RowSource& source, Size from, Size to) {
  const size_t before = stride_for(from.width), after = stride_for(to.width);
  const auto columns = mixes(from.width, to.width);
  std::vector<uint32_t> strip(kLanes * before), turned(kLanes * before), mixed(kLanes * after);
  std::vector<uint32_t> wide(runs_in(from.height) * kLanes * after);
  for (int top = 0; top < from.height; top += kLanes) {
    // On their side, columns mix as rows do.
    for (int y = top; y < std::min(top + kLanes, from.height); y++)
      source(y, &strip[(y - top) * before]);
    for (int x = 0; x < from.width; x += kLanes)
      turn(&strip[x], before, &turned[x * kLanes], kLanes);
    for (int x = 0; x < to.width; x++)
      blend(columns[x], turned.data(), kLanes, 1, &mixed[x * kLanes]);
    for (int x = 0; x < to.width; x += kLanes)
      turn(&mixed[x * kLanes], kLanes, &wide[top * after + x], after);
  }
  return [=, wide = std::move(wide), rows = mixes(from.height, to.height)](int y, uint32_t* out) {
    blend(rows[y], wide.data(), after, runs_in(to.width), out);
  };
}

}  // namespace resizing

void lanczos(const uint8_t* from, std::span<const Size> sizes, uint8_t* to) {
  using namespace resizing;
  const size_t first = 4 * size_t(sizes.front().width), last = 4 * size_t(sizes.back().width);
  RowSource source = [&](int y, uint32_t* out) { std::memcpy(out, from + y * first, first); };
  for (size_t i = 1; i < sizes.size(); i++) source = resized(source, sizes[i - 1], sizes[i]);
  std::vector<uint32_t> row(stride_for(sizes.back().width));
  for (int y = 0; y < sizes.back().height; y++) {
    source(y, row.data());
    std::memcpy(to + y * last, row.data(), last);
  }
}

}  // namespace weft
