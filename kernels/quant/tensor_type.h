// Tensor formats as model files store them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

namespace tessera {

// The values are GGUF's type ids.
enum class TensorType : uint8_t {
  F32 = 0,
  F16 = 1,
  Q4_0 = 2,
  Q4_1 = 3,
  Q5_0 = 6,
  Q5_1 = 7,
  Q8_0 = 8,
  Q2_K = 10,
  Q3_K = 11,
  Q4_K = 12,
  Q5_K = 13,
  Q6_K = 14,
  IQ2_XXS = 16,
  IQ2_XS = 17,
  IQ3_XXS = 18,
  IQ1_S = 19,
  IQ4_NL = 20,
  IQ3_S = 21,
  IQ2_S = 22,
  IQ4_XS = 23,
  I32 = 26,
  IQ1_M = 29,
  BF16 = 30,
  MXFP4 = 39,
  Q2_0 = 42,
  ROCmFP4 = 100,
  FP4_FAST = 101,
  ROCmFP3 = 104,
  ROCmFP2 = 107,
  FP8 = 255,  // Not GGUF's: see kFp8Type.
};

struct TypeTraits {
  TensorType type;
  std::string_view name;
  int block_weights;
  int block_bytes;
};

// The types of weights.
inline constexpr TypeTraits kTensorTypes[] = {
    {TensorType::F32, "F32", 1, 4},           {TensorType::F16, "F16", 1, 2},
    {TensorType::BF16, "BF16", 1, 2},         {TensorType::Q4_0, "Q4_0", 32, 18},
    {TensorType::Q4_1, "Q4_1", 32, 20},       {TensorType::Q5_0, "Q5_0", 32, 22},
    {TensorType::Q5_1, "Q5_1", 32, 24},       {TensorType::Q8_0, "Q8_0", 32, 34},
    {TensorType::Q2_K, "Q2_K", 256, 84},      {TensorType::Q3_K, "Q3_K", 256, 110},
    {TensorType::Q4_K, "Q4_K", 256, 144},     {TensorType::Q5_K, "Q5_K", 256, 176},
    {TensorType::Q6_K, "Q6_K", 256, 210},     {TensorType::IQ2_XXS, "IQ2_XXS", 256, 66},
    {TensorType::IQ3_S, "IQ3_S", 256, 110},   {TensorType::IQ4_NL, "IQ4_NL", 32, 18},
    {TensorType::IQ4_XS, "IQ4_XS", 256, 136}, {TensorType::MXFP4, "MXFP4", 32, 17},
    {TensorType::ROCmFP2, "ROCmFP2", 32, 10}, {TensorType::ROCmFP3, "ROCmFP3", 32, 14},
    {TensorType::ROCmFP4, "ROCmFP4", 32, 18}, {TensorType::FP4_FAST, "FP4_FAST", 32, 17},
    {TensorType::Q2_0, "Q2_0", 64, 18},       {TensorType::IQ3_XXS, "IQ3_XXS", 256, 98},
    {TensorType::IQ2_XS, "IQ2_XS", 256, 74},  {TensorType::IQ2_S, "IQ2_S", 256, 82},
    {TensorType::IQ1_S, "IQ1_S", 256, 50},    {TensorType::IQ1_M, "IQ1_M", 256, 56},
};

// For tables of indices, which no GEMM takes.
inline constexpr TypeTraits kIndexType{TensorType::I32, "I32", 1, 4};

// What safetensors' E4M3 matrices become: an f32 scale, and then 128 of the file's bytes. Only a
// device with DeviceInfo::has_fp8 loads it, and only as a plain or gated matrix.
inline constexpr TypeTraits kFp8Type{TensorType::FP8, "FP8", 128, 132};

// Empty if tessera does not support the id.
constexpr std::optional<TypeTraits> find_type(uint32_t id) {
  if (id == static_cast<uint32_t>(kIndexType.type)) return kIndexType;
  for (const TypeTraits& traits : kTensorTypes)
    if (static_cast<uint32_t>(traits.type) == id) return traits;
  return std::nullopt;
}

constexpr TypeTraits traits_of(TensorType type) {
  if (type == kFp8Type.type) return kFp8Type;
  return find_type(static_cast<uint32_t>(type)).value_or(TypeTraits{});
}

constexpr bool is_quantised(TensorType type) { return traits_of(type).block_weights > 1; }

// A row-major matrix in a file's format: one row for each output. It does not own its bytes.
struct HostMatrix {
  TensorType type = TensorType::F32;
  int rows = 0;
  int cols = 0;
  const uint8_t* data = nullptr;
  // Asks a GPU never to round the input to int8. It holds for all parts of Device::load_matrix().
  bool precise = false;

  size_t row_bytes() const {
    const TypeTraits traits = traits_of(type);
    return static_cast<size_t>(cols / traits.block_weights) * traits.block_bytes;
  }
  size_t bytes() const { return row_bytes() * rows; }
};

// Throws unless the rows are whole blocks of a type of weights.
void require_weights(const HostMatrix& matrix);

// Cuts a matrix between its rows. Throws if `count` does not divide them.
std::vector<HostMatrix> equal_runs(const HostMatrix& matrix, int count);

// Decodes one row into `matrix.cols` floats.
void decode_row(const HostMatrix& matrix, int row, float* out);

}  // namespace tessera
