// How an image is cut into patches. A token is made of a square of them, and those of each token
// come together, so that merging or pooling them is only a reshape.
#pragma once

#include <cstdint>
#include <vector>

#include "media/image.h"

namespace tessera::vision {

inline constexpr int kChannels = 3;

// In patches, from the top left.
struct PatchPlace {
  int32_t row = 0;
  int32_t column = 0;
};

struct Patching {
  int size = 0;   // A patch's side, in pixels.
  int merge = 1;  // A token's side, in patches.

  int token_side() const { return size * merge; }
  int per_token() const { return merge * merge; }
  int values() const { return size * size * kChannels; }  // As [row, column, channel].
  int width() const { return (values() + 7) / 8 * 8; }    // Padded for a GPU's matrices.
  int tokens(ImageSize tile) const {
    return (tile.width / token_side()) * (tile.height / token_side());
  }

  std::vector<PatchPlace> places(ImageSize tile) const;  // In the order of the encoder's rows.
  // Appends width() bytes for each patch of each tile of the image, row by row.
  void cut(const Image& image, ImageSize tile, std::vector<uint8_t>& pixels) const;
};

}  // namespace tessera::vision
