// From a PNG, JPEG, WebP or GIF file to its pixels. The bytes decide the format.
#pragma once

#include <stdexcept>
#include <string_view>

#include "media/image.h"

namespace tessera {

// Its message continues a sentence about the file: "is a damaged JPEG image (...)".
struct ImageError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

bool looks_like_image(std::string_view file);  // Even of a format that tessera lacks.

// These throw ImageError. The first reads only the header, so that the caller can bound the second.
ImageSize read_image_size(std::string_view file);
// Turned as its EXIF data says, and over white. Of an animation, the first frame.
Image decode_image(std::string_view file);

}  // namespace tessera
