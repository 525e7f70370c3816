#include "media/resize.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <string>

#include "weights/file.h"

namespace tessera {
namespace {

Image noise(ImageSize size) {
  Image image{size, std::vector<uint8_t>(size_t{3} * size.width * size.height)};
  for (uint64_t i = 0; i < image.rgb.size(); ++i)
    image.rgb[i] = static_cast<uint8_t>(i * i * 2654435761 >> 13);
  return image;
}

int largest_difference(const Image& image, const std::string& hex) {
  REQUIRE(hex.size() == 2 * image.rgb.size());
  int largest = 0;
  for (size_t i = 0; i < image.rgb.size(); ++i)
    largest = std::max(largest, std::abs(image.rgb[i] - std::stoi(hex.substr(2 * i, 2), {}, 16)));
  return largest;
}

TEST_CASE("resizing has torchvision's bits, and is within two levels of Pillow") {
  const auto golden = nlohmann::json::parse(read_text("tests/vision/data/resizes.json"));
  REQUIRE(!golden["cases"].empty());
  for (const nlohmann::json& one : golden["cases"]) {
    INFO(one["from"].dump(), " to ", one["to"].dump(), " with filter ", one["filter"].dump());
    const ImageSize to{one["to"][0], one["to"][1]};
    const Image resized = resize(noise({one["from"][0], one["from"][1]}), to, one["filter"]);
    CHECK(resized.size == to);
    CHECK(largest_difference(resized, one["torchvision"]) == 0);
    CHECK(largest_difference(resized, one["pillow"]) <= 2);
  }
}

// Each axis is resized by itself, so a slice along the other one, too small to share out, must
// agree.
TEST_CASE("threads change no byte of a large image") {
  const Image large = noise({1201, 1203});
  const auto crop = [](const Image& image, int left, int top, ImageSize size) {
    Image part{size, {}};
    for (int y = top; y < top + size.height; ++y)
      std::copy_n(&image.rgb[size_t{3} * (y * image.size.width + left)], 3 * size.width,
                  std::back_inserter(part.rgb));
    return part;
  };
  constexpr ResizeFilter kFilter = ResizeFilter::kBicubic;
  const Image narrow = resize(large, {77, 1203}, kFilter);
  for (int top = 0; top < 1203; top += 401)
    CHECK(resize(crop(large, 0, top, {1201, 401}), {77, 401}, kFilter).rgb ==
          crop(narrow, 0, top, {77, 401}).rgb);
  CHECK(resize(crop(large, 1100, 0, {101, 1203}), {101, 77}, kFilter).rgb ==
        crop(resize(large, {1201, 77}, kFilter), 1100, 0, {101, 77}).rgb);
}

}  // namespace
}  // namespace tessera
