// What images change in attention: RoPE's positions, and the keys that a token sees.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/device/types.h"

namespace tessera {

// A token's positions for RoPE. They are equal unless it lies in an image with a grid.
struct RopeIndex {
  int32_t time, row, column;

  constexpr int of_pair(int pair, RopeSections sections) const {
    return pair % 3 == 1 && pair < 3 * sections.rows      ? row
           : pair % 3 == 2 && pair < 3 * sections.columns ? column
                                                          : time;
  }
};

// The images in [image, end) and `offset` are those of the token's span.
constexpr RopeIndex rope_index(int position, const ImageRange* image, const ImageRange* end,
                               int offset) {
  for (; image != end && image->end() <= position; ++image) offset += image->rope_offset();
  if (image == end || position < image->position || image->columns == 0)
    return {position + offset, position + offset, position + offset};
  const int time = image->position + offset, index = position - image->position;
  return {time, time + index / image->columns, time + index % image->columns};
}

// Cuts a prefill span where its mask changes, and calls visit(first, end, bidirectional) with the
// positions of each run. A bidirectional run's tokens see the keys up to its end.
template <class Visit>
void for_each_run(const BatchSpan& span, const Visit& visit) {
  int first = span.position;
  const int end = first + span.tokens;
  if (span.bidirectional) return visit(first, end, true);
  if (span.bidirectional_images)
    for (const ImageRange& image : span.images) {
      if (first < image.position) visit(first, image.position, false);
      visit(std::max(first, image.position), image.end(), true);
      first = image.end();
    }
  if (first < end) visit(first, end, false);
}

}  // namespace tessera
