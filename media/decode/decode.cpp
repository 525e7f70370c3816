#include "media/decode/decode.h"

#include <fmt/format.h>

#include "media/decode/formats.h"
#include "media/decode/orientation.h"

namespace tessera {
namespace {

using namespace std::string_view_literals;

struct Format {
  std::string_view name;
  size_t offset;
  std::string_view signature;
  media::Header (*read_header)(std::string_view) = nullptr;  // Null if it is only recognised.
  Image (*decode)(std::string_view) = nullptr;
};

constexpr Format kFormats[] = {
    {"PNG", 0, "\x89PNG", media::read_png_header, media::decode_png},
    {"JPEG", 0, "\xFF\xD8\xFF", media::read_jpeg_header, media::decode_jpeg},
    {"WebP", 8, "WEBP", media::read_webp_header, media::decode_webp},
    {"GIF", 0, "GIF8", media::read_gif_header, media::decode_gif},
    {"AVIF", 4, "ftypavi"},
    {"HEIC", 4, "ftyphe"},
    {"HEIC", 4, "ftypmif1"},
    {"JPEG XL", 0, "\xFF\x0A"},
    {"JPEG XL", 4, "JXL "},
    {"TIFF", 0, "II*\0"sv},
    {"TIFF", 0, "MM\0*"sv},
    {"BMP", 0, "BM"},
    {"PDF", 0, "%PDF"},
};

const Format* find_format(std::string_view file) {
  static constexpr Format kSvg{"SVG"};
  constexpr size_t kSvgPrologueBytes = 1024;
  for (const Format& format : kFormats)
    if (file.size() >= format.offset && file.substr(format.offset).starts_with(format.signature))
      return &format;
  return file.substr(0, kSvgPrologueBytes).find("<svg") != std::string_view::npos ? &kSvg : nullptr;
}

template <class Read>
auto with_format(std::string_view file, Read read) {
  const Format* const format = find_format(file);
  if (format == nullptr) throw ImageError("is not a PNG, JPEG, WebP or GIF image");
  if (format->decode == nullptr)
    throw ImageError(fmt::format(
        "is in the {} format, which is not supported: convert it to PNG, JPEG, WebP or GIF",
        format->name));
  try {
    const media::Header header = format->read_header(file);
    if (media::count_pixels(header.size) == 0) throw ImageError("it has no pixels");
    return read(*format, header.size, media::Orientation::from_exif(header.exif));
  } catch (const ImageError& error) {
    throw ImageError(fmt::format("is a damaged {} image ({})", format->name, error.what()));
  }
}

}  // namespace

bool looks_like_image(std::string_view file) { return find_format(file) != nullptr; }

ImageSize read_image_size(std::string_view file) {
  return with_format(file, [](const Format&, ImageSize size, media::Orientation orientation) {
    return orientation.upright(size);
  });
}

Image decode_image(std::string_view file) {
  return with_format(file, [&](const Format& format, ImageSize, media::Orientation orientation) {
    return orientation.upright(format.decode(file));
  });
}

Image media::over_white(ImageSize size, std::span<const uint8_t> rgba) {
  Image image{size, std::vector<uint8_t>(count_pixels(size) * 3)};
  uint8_t* next = image.rgb.data();
  for (size_t at = 0; at < rgba.size(); at += 4)
    for (size_t channel = 0; channel < 3; ++channel)
      *next++ = 255 - ((255U - rgba[at + channel]) * rgba[at + 3] + 127) / 255;
  return image;
}

}  // namespace tessera
