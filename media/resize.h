// Antialiased resizing, with the bits of torchvision's on uint8, which transformers' processors
// use. Pillow has the same filters with wider weights, so a few of its values differ by a level.
#pragma once

#include <cstdint>

#include "media/image.h"

namespace tessera {

// The values are Pillow's, as in a processor's "resample".
enum class ResizeFilter : uint8_t { kLanczos = 1, kBilinear = 2, kBicubic = 3 };

Image resize(const Image& image, ImageSize size, ResizeFilter filter);

}  // namespace tessera
