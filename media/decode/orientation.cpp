#include "media/decode/orientation.h"

#include <cstring>

namespace tessera::media {

// EXIF data is a TIFF file, and the tag is in its first directory.
Orientation Orientation::from_exif(std::string_view exif) {
  constexpr std::string_view kPrefix("Exif\0\0", 6);
  constexpr size_t kTag = 0x112, kLong = 4, kEntryBytes = 12;
  constexpr Orientation kOrientations[] = {
      {false, false, false}, {false, true, false}, {false, true, true}, {false, false, true},
      {true, false, false},  {true, false, true},  {true, true, true},  {true, true, false}};
  if (exif.starts_with(kPrefix)) exif.remove_prefix(kPrefix.size());
  const bool big_endian = exif.starts_with("MM");
  if (!big_endian && !exif.starts_with("II")) return {};
  const auto number = [&](size_t at, size_t bytes) {  // 0 past the end.
    size_t value = 0;
    for (size_t i = 0; i < bytes && at + bytes <= exif.size(); ++i)
      value = value << 8 | static_cast<uint8_t>(exif[at + (big_endian ? i : bytes - 1 - i)]);
    return value;
  };
  const size_t directory = number(4, 4);
  for (size_t i = 0; i < number(directory, 2); ++i) {
    const size_t entry = directory + 2 + i * kEntryBytes;
    if (number(entry, 2) != kTag) continue;
    const size_t value = number(entry + 8, number(entry + 2, 2) == kLong ? 4 : 2);
    if (1 <= value && value <= std::size(kOrientations)) return kOrientations[value - 1];
  }
  return {};
}

ImageSize Orientation::upright(ImageSize stored) const {
  return transposed ? ImageSize{stored.height, stored.width} : stored;
}

Image Orientation::upright(Image stored) const {
  if (!transposed && !from_right && !from_bottom) return stored;
  const auto [width, height] = stored.size;
  Image image{upright(stored.size), std::vector<uint8_t>(stored.rgb.size())};
  uint8_t* next = image.rgb.data();
  for (int y = 0; y < image.size.height; ++y)
    for (int x = 0; x < image.size.width; ++x, next += 3) {
      const int across = transposed ? y : x, down = transposed ? x : y;
      const size_t column = from_right ? width - 1 - across : across;
      const size_t row = from_bottom ? height - 1 - down : down;
      std::memcpy(next, &stored.rgb[(row * width + column) * 3], 3);
    }
  return image;
}

}  // namespace tessera::media
