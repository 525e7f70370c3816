// GGUF's types that no device reads. The ternary and binary ones are exact in Q2_0.
#include <algorithm>
#include <array>
#include <optional>

#include "weights/repack/repacker.h"
#include "weights/repack/rows.h"

namespace tessera::repack {
namespace {

constexpr ForeignType kTq1{34, {TensorType::Q2_0, "TQ1_0", 256, 54}};
constexpr ForeignType kTq2{35, {TensorType::Q2_0, "TQ2_0", 256, 66}};
constexpr ForeignType kNvfp4{40, {TensorType::Q8_0, "NVFP4", 64, 36}};
constexpr ForeignType kQ1{41, {TensorType::Q2_0, "Q1_0", 128, 18}};
constexpr const ForeignType* kForeignTypes[] = {&kTq1, &kTq2, &kNvfp4, &kQ1};

// Each gives a block's codes as Q2_0 has them, and returns where its scale is.
using Unpack = const uint8_t* (*)(const uint8_t* block, uint8_t* codes);

// A scale, then a sign bit for each weight.
const uint8_t* unpack_q1(const uint8_t* block, uint8_t* codes) {
  for (int i = 0; i < 128; ++i) codes[i] = 2 * (block[2 + i / 8] >> i % 8 & 1);
  return block;
}

// Two runs of 32 bytes, each with four planes of 2 bits, then a scale.
const uint8_t* unpack_tq2(const uint8_t* block, uint8_t* codes) {
  for (int i = 0; i < 256; ++i) codes[i] = block[i / 128 * 32 + i % 32] >> (i % 128 / 32 * 2) & 3;
  return block + 64;
}

// Runs of 32, 16 and 4 bytes, then a scale. A byte is a fraction of 256 with 5 or 4 ternary digits.
const uint8_t* unpack_tq1(const uint8_t* block, uint8_t* codes) {
  for (const auto& [bytes, digits] : {std::pair{32, 5}, {16, 5}, {4, 4}}) {
    for (int digit = 0, power = 1; digit < digits; ++digit, power *= 3)
      for (int i = 0; i < bytes; ++i) *codes++ = (block[i] * power & 255) * 3 >> 8;
    block += bytes;
  }
  return block;
}

void repack_ternary(Repacker& repacker, const StoredTensor& tensor, const TypeTraits& layout,
                    Unpack unpack) {
  constexpr TypeTraits kQ2 = traits_of(TensorType::Q2_0);
  const int64_t blocks = tensor.shape.back() / layout.block_weights;
  repacker.add(tensor, [=, data = tensor.data](int64_t row, uint8_t* out) {
    std::array<uint8_t, 256> codes{};
    for (int64_t block = row * blocks; block < (row + 1) * blocks; ++block) {
      const uint8_t* scale = unpack(data + block * layout.block_bytes, codes.data());
      for (int i = 0; i < layout.block_weights; i += kQ2.block_weights, out += kQ2.block_bytes)
        write_q2_0(&codes[i], scale, out);
    }
  });
}

// A block is four E4M3 scales, then 8 bytes for each: codes i and i + 8 share a byte. A tensor
// NAME.scale holds one more factor, or one for each expert.
void repack_nvfp4(Repacker& repacker, const StoredTensor& tensor) {
  const std::string stem = tensor.name.substr(0, tensor.name.rfind('.'));
  repacker.take(stem + ".input_scale");
  const int64_t cols = tensor.shape.back();
  int64_t rows_each = tensor.elements() / cols;
  std::optional<Floats> factors;
  if (const StoredTensor* scale = repacker.take(stem + ".scale")) {
    repacker.check(scale->type == TensorType::F32 &&
                       (scale->elements() == 1 ||
                        (tensor.shape.size() == 3 && scale->elements() == tensor.shape.front())),
                   *scale, "must be one F32 number, or one for each expert");
    factors.emplace(*scale);
    rows_each /= scale->elements();
  }
  const auto write = [=, data = tensor.data](int64_t row, uint8_t* out) {
    std::vector<uint8_t> codes(cols), scales(cols / kNvfp4Group);
    const uint8_t* blocks = data + row * (cols / 64 * kNvfp4.layout.block_bytes);
    for (size_t group = 0; group < scales.size(); ++group) {
      const uint8_t* block = blocks + group / 4 * kNvfp4.layout.block_bytes;
      scales[group] = block[group % 4];
      for (size_t i = 0; i < kNvfp4Group; ++i)
        codes[group * kNvfp4Group + i] = block[4 + group % 4 * 8 + i % 8] >> (i / 8 * 4) & 15;
    }
    write_nvfp4(codes, scales.data(), factors ? (*factors)[row / rows_each] : 1, out);
  };
  repacker.add({tensor.name, type_for_nvfp4(cols), tensor.shape, nullptr, 0, tensor.source}, write);
}

}  // namespace

const ForeignType* find_foreign_type(uint32_t id) {
  const auto* found = std::ranges::find(kForeignTypes, id, &ForeignType::id);
  return found == std::end(kForeignTypes) ? nullptr : *found;
}

void repack_gguf(FileContents& contents) {
  Repacker repacker(contents);
  for (const StoredTensor& tensor : repacker.tensors()) {
    if (tensor.source.empty()) continue;
    repacker.take(tensor.name);
    if (tensor.source == kNvfp4.layout.name)
      repack_nvfp4(repacker, tensor);
    else if (tensor.source == kQ1.layout.name)
      repack_ternary(repacker, tensor, kQ1.layout, unpack_q1);
    else if (tensor.source == kTq1.layout.name)
      repack_ternary(repacker, tensor, kTq1.layout, unpack_tq1);
    else
      repack_ternary(repacker, tensor, kTq2.layout, unpack_tq2);
  }
  repacker.finish();
}

}  // namespace tessera::repack
