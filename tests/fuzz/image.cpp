// The input is an image's file. It is refused, or decodes to the size that its header gives.
#include "media/decode/decode.h"
#include "media/decode/orientation.h"
#include "tests/fuzz/fuzz.h"

namespace tessera::fuzz {

void test_one(std::string_view input) {
  constexpr int64_t kMaxPixels = 1 << 18;
  media::Orientation::from_exif(input);
  try {
    const ImageSize size = read_image_size(input);
    const int64_t pixels = int64_t{size.width} * size.height;
    require(pixels > 0);
    if (pixels > kMaxPixels) return;
    const Image image = decode_image(input);
    require(image.size == size && std::ssize(image.rgb) == pixels * 3);
  } catch (const ImageError& error) {
    require(std::string_view(error.what()).starts_with("is "));
  }
}

}  // namespace tessera::fuzz
