// Cameras store a photo as the sensor lay, and note in its EXIF data how to turn it.
#pragma once

#include <string_view>

#include "media/image.h"

namespace tessera::media {

// How to read the stored pixels so that they are upright.
struct Orientation {
  bool transposed = false;  // Rows come from columns.
  bool from_right = false;
  bool from_bottom = false;

  // Data that is damaged or has no orientation leaves the image as it is.
  static Orientation from_exif(std::string_view exif);

  ImageSize upright(ImageSize stored) const;
  Image upright(Image stored) const;
};

}  // namespace tessera::media
