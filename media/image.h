// An image as a vision encoder takes it: upright, opaque and in RGB.
#pragma once

#include <cstdint>
#include <vector>

namespace tessera {

struct ImageSize {
  int width = 0;
  int height = 0;

  bool operator==(const ImageSize&) const = default;
};

struct Image {
  ImageSize size;
  std::vector<uint8_t> rgb;  // [height, width, 3]
};

}  // namespace tessera
