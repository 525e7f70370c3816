// What decode.cpp needs of each format. These throw ImageError with the library's reason.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "media/decode/decode.h"

namespace tessera::media {

inline constexpr const char* kTruncated = "the file ends too soon";

struct Header {
  ImageSize size;  // As stored.
  std::string exif;
};

Header read_png_header(std::string_view file);
Header read_jpeg_header(std::string_view file);
Header read_webp_header(std::string_view file);
Header read_gif_header(std::string_view file);

Image decode_png(std::string_view file);
Image decode_jpeg(std::string_view file);
Image decode_webp(std::string_view file);
Image decode_gif(std::string_view file);

inline size_t count_pixels(ImageSize size) { return static_cast<size_t>(size.width) * size.height; }

Image over_white(ImageSize size, std::span<const uint8_t> rgba);

}  // namespace tessera::media
