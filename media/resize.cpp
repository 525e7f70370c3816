// A horizontal pass and then a vertical one, in fixed point, each rounded to bytes. Both blend
// whole lines of bytes, which the compiler vectorises: the first transposes strips of rows for it.
#include "media/resize.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <future>
#include <numbers>

namespace tessera {
namespace {

constexpr size_t kChannels = 3;
constexpr size_t kStripRows = 16;
constexpr size_t kBlock = kStripRows * kChannels;  // The bytes that are blended at once.

double radius_of(ResizeFilter filter) {
  return filter == ResizeFilter::kBilinear ? 1 : filter == ResizeFilter::kBicubic ? 2 : 3;
}

double sinc(double x) {
  return x == 0 ? 1 : std::sin(std::numbers::pi * x) / (std::numbers::pi * x);
}

double response(ResizeFilter filter, double x) {
  x = std::abs(x);
  if (x >= radius_of(filter)) return 0;
  if (filter == ResizeFilter::kBilinear) return 1 - x;
  if (filter == ResizeFilter::kLanczos) return sinc(x) * sinc(x / 3);
  return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : ((-0.5 * x + 2.5) * x - 4) * x + 2;  // Catmull-Rom
}

// What each output along one axis takes from its inputs.
class Taps {
 public:
  Taps(int inputs, int outputs, ResizeFilter filter) {
    const double scale = static_cast<double>(inputs) / outputs, stretch = std::max(scale, 1.0);
    const double radius = radius_of(filter) * stretch;
    std::vector<double> exact;
    for (int output = 0; output < outputs; ++output) {
      const double centre = scale * (output + 0.5);
      const int first = std::max(static_cast<int>(std::floor(centre - radius + 0.5)), 0);
      const int end = std::min(static_cast<int>(std::floor(centre + radius + 0.5)), inputs);
      windows_.push_back({static_cast<size_t>(first), exact.size(), exact.size() + end - first});
      double sum = 0;
      for (int input = first; input < end; ++input)
        sum += exact.emplace_back(response(filter, (input - centre + 0.5) * (1 / stretch)));
      for (size_t tap = windows_.back().first_tap; tap < exact.size(); ++tap) exact[tap] /= sum;
    }
    // As many bits as keep the weights within an int16_t, and their sums within an int32_t.
    constexpr int kMaxBits = 22;
    const double largest = std::ranges::max(exact);
    while (bits_ < kMaxBits && std::lround(std::ldexp(largest, bits_ + 1)) <= INT16_MAX) ++bits_;
    for (const double weight : exact)
      weights_.push_back(static_cast<int16_t>(std::lround(weight * (1 << bits_))));
  }

  // One output's first kCount bytes, from inputs that lie `stride` bytes apart.
  template <size_t kCount>
  std::array<uint8_t, kCount> blend(size_t output, const uint8_t* inputs, size_t stride) const {
    const Window& window = windows_[output];
    std::array<int32_t, kCount> sums;
    sums.fill(1 << (bits_ - 1));
    inputs += window.first_input * stride;
    for (size_t tap = window.first_tap; tap < window.end_tap; ++tap, inputs += stride) {
      const int16_t weight = weights_[tap];
#pragma GCC unroll 4
      for (size_t i = 0; i < kCount; ++i) sums[i] += weight * int16_t{inputs[i]};
    }
    std::array<uint8_t, kCount> bytes;
    for (size_t i = 0; i < kCount; ++i)
      bytes[i] = std::clamp<int16_t>(static_cast<int16_t>(sums[i] >> bits_), 0, UINT8_MAX);
    return bytes;
  }

 private:
  struct Window {
    size_t first_input, first_tap, end_tap;
  };

  std::vector<Window> windows_;
  std::vector<int16_t> weights_;
  int bits_ = 0;
};

Image blank(int width, int height) {
  return {{width, height}, std::vector<uint8_t>(kChannels * width * height)};
}

// Calls work(first, end) on shares of `lines`, with a thread for each share if `image` is large.
template <class Work>
void share_out(const Image& image, size_t lines, const Work& work) {
  constexpr size_t kMaxThreads = 4, kBytesEach = 1 << 20;
  const size_t shares = std::clamp<size_t>(image.rgb.size() / kBytesEach, 1, kMaxThreads);
  std::vector<std::future<void>> others;
  others.reserve(shares - 1);
  for (size_t i = 1; i < shares; ++i)
    others.push_back(
        std::async(std::launch::async, work, lines * i / shares, lines * (i + 1) / shares));
  work(0, lines / shares);
  for (std::future<void>& other : others) other.get();
}

Image resize_width(const Image& image, int width, ResizeFilter filter) {
  const Taps taps(image.size.width, width, filter);
  Image out = blank(width, image.size.height);
  const size_t from = image.size.width, to = width, height = image.size.height;
  share_out(image, height, [&, from, to](size_t first, size_t end) {
    std::vector<uint8_t> strip(from * kBlock);  // [column, row, channel]
    for (size_t top = first; top < end; top += kStripRows) {
      const size_t rows = std::min(kStripRows, end - top);
      const uint8_t* source = &image.rgb[top * from * kChannels];
      uint8_t* target = &out.rgb[top * to * kChannels];
      const auto copy_column = [rows](const uint8_t* in, size_t in_step, uint8_t* at, size_t step) {
        for (size_t row = 0; row < rows; ++row)
          std::memcpy(at + row * step, in + row * in_step, kChannels);
      };
      for (size_t x = 0; x < from; ++x)
        copy_column(source + x * kChannels, from * kChannels, &strip[x * kBlock], kChannels);
      for (size_t x = 0; x < to; ++x)
        copy_column(taps.blend<kBlock>(x, strip.data(), kBlock).data(), kChannels,
                    target + x * kChannels, to * kChannels);
    }
  });
  return out;
}

Image resize_height(const Image& image, int height, ResizeFilter filter) {
  const Taps taps(image.size.height, height, filter);
  Image out = blank(image.size.width, height);
  const size_t line = kChannels * image.size.width;
  share_out(image, height, [&, line](size_t first, size_t end) {
    for (size_t y = first; y < end; ++y) {
      size_t x = 0;
      for (; x + kBlock <= line; x += kBlock)
        std::memcpy(&out.rgb[y * line + x], taps.blend<kBlock>(y, &image.rgb[x], line).data(),
                    kBlock);
      for (; x < line; ++x) out.rgb[y * line + x] = taps.blend<1>(y, &image.rgb[x], line).front();
    }
  });
  return out;
}

}  // namespace

Image resize(const Image& image, ImageSize size, ResizeFilter filter) {
  if (size == image.size) return image;
  if (size.height == image.size.height) return resize_width(image, size.width, filter);
  if (size.width == image.size.width) return resize_height(image, size.height, filter);
  return resize_height(resize_width(image, size.width, filter), size.height, filter);
}

}  // namespace tessera
