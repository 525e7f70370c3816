#include <png.h>

#include <new>
#include <utility>

#include "media/decode/formats.h"

namespace tessera::media {
namespace {

[[noreturn]] void fail(png_structp /*png*/, png_const_charp message) { throw ImageError(message); }
void ignore(png_structp /*png*/, png_const_charp /*message*/) {}

void read_bytes(png_structp png, png_bytep to, size_t count) {
  auto& rest = *static_cast<std::string_view*>(png_get_io_ptr(png));
  if (count > rest.size()) throw ImageError(kTruncated);
  rest.remove_prefix(rest.copy(reinterpret_cast<char*>(to), count));
}

struct Png {
  explicit Png(std::string_view file) : rest(file) {}
  Png(const Png&) = delete;
  Png& operator=(const Png&) = delete;
  ~Png() { png_destroy_read_struct(&png, &info, nullptr); }

  ImageSize read_header() {
    if (info == nullptr) throw std::bad_alloc();
    png_set_read_fn(png, &rest, read_bytes);
    // Text and colour profiles are compressed, and could take long to inflate for nothing.
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_AS_DEFAULT,
                                reinterpret_cast<png_const_bytep>("eXIf"), 1);
    png_read_info(png, info);
    return {static_cast<int>(png_get_image_width(png, info)),
            static_cast<int>(png_get_image_height(png, info))};
  }

  std::string_view rest;
  png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, nullptr, fail, ignore);
  png_infop info = png_create_info_struct(png);
};

}  // namespace

Header read_png_header(std::string_view file) {
  Png reader(file);
  Header header{reader.read_header()};
  png_uint_32 bytes = 0;
  if (png_bytep exif = nullptr; png_get_eXIf_1(reader.png, reader.info, &bytes, &exif) != 0)
    header.exif.assign(exif, exif + bytes);
  return header;
}

Image decode_png(std::string_view file) {
  Png reader(file);
  const ImageSize size = reader.read_header();
  png_set_expand(reader.png);  // Palettes, few bits, and a transparent colour.
  png_set_scale_16(reader.png);
  png_set_gray_to_rgb(reader.png);
  const int passes = png_set_interlace_handling(reader.png);
  png_read_update_info(reader.png, reader.info);
  const size_t stride = png_get_rowbytes(reader.png, reader.info);
  std::vector<uint8_t> pixels(stride * size.height);
  for (int pass = 0; pass < passes; ++pass)
    for (size_t at = 0; at < pixels.size(); at += stride)
      png_read_row(reader.png, &pixels[at], nullptr);
  if (png_get_channels(reader.png, reader.info) == 4) return over_white(size, pixels);
  return {size, std::move(pixels)};
}

}  // namespace tessera::media
