#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <set>
#include <vector>

#include "kernels/quant/blocks.h"
#include "kernels/quant/half.h"
#include "kernels/quant/quantise.h"
#include "kernels/quant/tensor_type.h"

namespace tessera {
namespace {

struct Golden {
  TensorType type;
  std::vector<uint8_t> bytes;
  std::vector<float> weights;
};

template <class T>
std::vector<T> read(std::istream& in, size_t count) {
  std::vector<T> values(count);
  in.read(reinterpret_cast<char*>(values.data()), static_cast<std::streamsize>(count * sizeof(T)));
  return values;
}

std::vector<Golden> goldens(const char* path = "tests/kernels/data/formats.bin") {
  std::ifstream in(path, std::ios::binary);
  std::vector<Golden> all;
  while (in.peek() != EOF) {
    const auto header = read<uint32_t>(in, 3);
    all.push_back({static_cast<TensorType>(header[0]), read<uint8_t>(in, header[2]),
                   read<float>(in, header[1])});
  }
  return all;
}

TEST_SUITE_BEGIN("formats");

TEST_CASE("every type decodes exactly as its reference does") {
  std::set<TensorType> seen = {TensorType::F32};
  for (const Golden& golden : goldens()) {
    INFO(traits_of(golden.type).name);
    const int cols = static_cast<int>(golden.weights.size());
    const HostMatrix matrix{golden.type, 1, cols, golden.bytes.data()};
    REQUIRE(matrix.bytes() == golden.bytes.size());
    std::vector<float> decoded(cols);
    decode_row(matrix, 0, decoded.data());
    CHECK(decoded == golden.weights);
    seen.insert(golden.type);
  }
  CHECK(seen.size() == std::size(kTensorTypes));
}

TEST_CASE("Q8_0 and Q4_0 encode exactly as the gguf package does") {
  const std::vector<Golden> all = goldens("tests/kernels/data/encoded.bin");
  CHECK(all.size() == 2);
  for (const Golden& golden : all) {
    INFO(traits_of(golden.type).name);
    std::vector<uint8_t> encoded(golden.bytes.size());
    encode_row(golden.type, golden.weights, encoded.data());
    CHECK(encoded == golden.bytes);
  }
}

TEST_CASE("encoding does not hide a weight that is not finite") {
  for (const TensorType type : {TensorType::Q8_0, TensorType::Q4_0})
    for (const float weight : {NAN, -INFINITY}) {
      std::vector<float> weights(kGroupSize, 1);
      weights[7] = weight;
      std::vector<uint8_t> block(traits_of(type).block_bytes);
      encode_row(type, weights, block.data());
      decode_row({type, 1, kGroupSize, block.data()}, 0, weights.data());
      CHECK(!std::isfinite(weights[7]));
    }
}

TEST_CASE("groups keep the promises of their levels") {
  for (const Golden& golden : goldens()) {
    if (!is_quantised(golden.type)) continue;
    INFO(traits_of(golden.type).name);
    const Levels levels = levels_of(golden.type);
    for (size_t index = 0; index < golden.weights.size() / kGroupSize; ++index) {
      const Group group = unpack_group(golden.type, golden.bytes.data(), static_cast<int>(index));
      CHECK(std::ranges::max(group.codes) < 1 << levels.bits);
    }
  }
}

TEST_CASE("every E4M3 scale has one byte") {
  for (int byte = 0; byte < 0x7f; ++byte)
    CHECK(formats::fp8_byte(formats::fp8_units(byte)) == byte);
}

TEST_CASE("indices decode as their values") {
  const std::vector<int32_t> indices = {0, 255, -7, 129279};
  std::vector<float> decoded(indices.size());
  decode_row({TensorType::I32, 1, 4, reinterpret_cast<const uint8_t*>(indices.data())}, 0,
             decoded.data());
  CHECK(decoded == std::vector<float>{0, 255, -7, 129279});
}

TEST_CASE("16-bit floats survive a round trip, and ties round to even") {
  int wrong = 0;
  for (uint16_t bits = 0; bits < 0x7bff; ++bits) {
    const float low = f16_to_float(bits);
    const float tie = (low + f16_to_float(bits + 1)) / 2;
    wrong += float_to_f16(low) != bits || float_to_f16(-low) != (bits | 0x8000) ||
             float_to_f16(tie) != bits + bits % 2 ||
             float_to_f16(std::nextafter(tie, 0.0F)) != bits ||
             float_to_f16(std::nextafter(tie, INFINITY)) != bits + 1;
    wrong += float_to_bf16(bf16_to_float(bits)) != bits ||
             float_to_bf16(float_from_bits(bits << 16 | 0x8000)) != bits + bits % 2;
  }
  CHECK(wrong == 0);
  CHECK(f16_to_float(1) == 0x1p-24F);
  CHECK(f16_to_float(float_to_f16(65519)) == 65504);
  CHECK(f16_to_float(float_to_f16(65520)) == INFINITY);
  CHECK(std::isnan(f16_to_float(float_to_f16(NAN))));
  CHECK(std::isnan(bf16_to_float(float_to_bf16(NAN))));
}

TEST_SUITE_END();

}  // namespace
}  // namespace tessera
