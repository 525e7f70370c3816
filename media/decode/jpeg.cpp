#include <cstdio>  // jpeglib.h needs it first.
//
#include <jpeglib.h>
//
#include <jerror.h>

#include <algorithm>
#include <array>
#include <memory>

#include "media/decode/formats.h"

namespace tessera::media {
namespace {

constexpr int kExifMarker = JPEG_APP0 + 1;
// Each scan of a progressive file is a pass over all its pixels. Encoders write about ten.
constexpr int kMaxScans = 100;
// After these the library makes up pixels. Cameras' files earn other warnings, which do no harm.
constexpr std::array kLostData = {JWRN_HIT_MARKER, JWRN_HUFF_BAD_CODE, JWRN_MUST_RESYNC};

[[noreturn]] void fail(j_common_ptr info) {
  std::array<char, JMSG_LENGTH_MAX> message{};
  info->err->format_message(info, message.data());
  throw ImageError(message.data());
}

void warn(j_common_ptr info, int /*level*/) {
  if (info->err->msg_code == JWRN_JPEG_EOF) throw ImageError(kTruncated);
  if (std::ranges::count(kLostData, info->err->msg_code) > 0) fail(info);
}

void count_scans(j_common_ptr info) {
  if (reinterpret_cast<j_decompress_ptr>(info)->input_scan_number > kMaxScans)
    throw ImageError("it has too many scans");
}

// A file whose header has been read.
struct Jpeg {
  explicit Jpeg(std::string_view file) {
    info.err = jpeg_std_error(&errors);
    errors.error_exit = fail;
    errors.emit_message = warn;
    jpeg_create_decompress(&info);
    info.progress = &progress;
    jpeg_mem_src(&info, reinterpret_cast<const uint8_t*>(file.data()), file.size());
    jpeg_save_markers(&info, kExifMarker, 0xFFFF);
    jpeg_read_header(&info, TRUE);
  }

  ImageSize size() const {
    return {static_cast<int>(info.image_width), static_cast<int>(info.image_height)};
  }

  jpeg_error_mgr errors{};
  jpeg_progress_mgr progress{.progress_monitor = count_scans};
  jpeg_decompress_struct info{};
  std::unique_ptr<jpeg_decompress_struct, void (*)(j_decompress_ptr)> cleanup{
      &info, jpeg_destroy_decompress};
};

// Files hold each ink inverted, as Photoshop writes it.
void inks_to_rgb(std::vector<uint8_t>& pixels) {
  size_t next = 0;
  for (size_t at = 0; at < pixels.size(); at += 4) {
    const unsigned black = pixels[at + 3];
    for (size_t ink = 0; ink < 3; ++ink) pixels[next++] = (pixels[at + ink] * black + 127) / 255;
  }
  pixels.resize(next);
}

}  // namespace

Header read_jpeg_header(std::string_view file) {
  Jpeg jpeg(file);
  for (jpeg_saved_marker_ptr marker = jpeg.info.marker_list; marker != nullptr;
       marker = marker->next) {
    const std::string_view data(reinterpret_cast<const char*>(marker->data), marker->data_length);
    if (data.starts_with("Exif")) return {jpeg.size(), std::string(data)};
  }
  return {jpeg.size()};
}

Image decode_jpeg(std::string_view file) {
  Jpeg jpeg(file);
  jpeg_decompress_struct& info = jpeg.info;
  const bool has_inks = info.out_color_space == JCS_CMYK;
  if (!has_inks) info.out_color_space = JCS_RGB;
  jpeg_start_decompress(&info);
  const size_t stride = size_t{info.output_width} * info.output_components;
  Image image{jpeg.size(), std::vector<uint8_t>(stride * info.output_height)};
  while (info.output_scanline < info.output_height) {
    JSAMPROW row = &image.rgb[stride * info.output_scanline];
    jpeg_read_scanlines(&info, &row, 1);
  }
  if (has_inks) inks_to_rgb(image.rgb);
  return image;
}

}  // namespace tessera::media
