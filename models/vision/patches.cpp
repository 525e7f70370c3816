#include "models/vision/patches.h"

#include <cstddef>

namespace tessera::vision {

std::vector<PatchPlace> Patching::places(ImageSize tile) const {
  const int columns = tile.width / token_side();
  std::vector<PatchPlace> all;
  for (int token = 0; token < tokens(tile); ++token)
    for (int patch = 0; patch < per_token(); ++patch)
      all.push_back(
          {token / columns * merge + patch / merge, token % columns * merge + patch % merge});
  return all;
}

void Patching::cut(const Image& image, ImageSize tile, std::vector<uint8_t>& pixels) const {
  const std::vector<PatchPlace> order = places(tile);
  const int across = image.size.width / tile.width, down = image.size.height / tile.height;
  const ptrdiff_t line = ptrdiff_t{kChannels} * image.size.width, run = ptrdiff_t{kChannels} * size;
  pixels.reserve(pixels.size() + order.size() * width() * across * down);
  for (int index = 0; index < across * down; ++index) {
    for (const auto [row, column] : order) {
      const ptrdiff_t top = index / across * tile.height + row * size;
      const ptrdiff_t left = index % across * tile.width + column * size;
      const uint8_t* corner = image.rgb.data() + top * line + left * kChannels;
      for (int y = 0; y < size; ++y)
        pixels.insert(pixels.end(), corner + y * line, corner + y * line + run);
      pixels.resize(pixels.size() + width() - values());
    }
  }
}

}  // namespace tessera::vision
