// Integer codes with a scale and a zero point for each group of a row's columns:
//
//   weight[row][col] = scale[row][g] * (code[row][col] - zero[row][g]),   g = group of col
//
// The formats differ in how they pack codes into 32-bit words. With n codes in a word:
//
//                        codes                 zero points             scales
//   GPTQ                 [cols / n, rows]      [groups, rows / n]      [groups, rows]
//   AWQ                  [cols, rows / n]      [groups, rows / n]      [groups, rows]
//   compressed-tensors   [rows, cols / n]      [rows / n, groups]      [rows, groups]
#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <optional>

#include "kernels/quant/blocks.h"
#include "weights/repack/repacker.h"
#include "weights/repack/rows.h"

namespace tessera::repack {
namespace {

using Shape = std::vector<int64_t>;

constexpr const char* kMisfit = "does not fit its matrix, at 2, 4 or 8 bits a weight";

// A matrix of unsigned codes.
struct Codes {
  const uint8_t* data = nullptr;  // If null, each is half of its range.
  int bits = 0;
  bool packs_rows = false;  // A word holds neighbouring rows, or else neighbouring columns.
  int64_t row_stride = 0, col_stride = 0;  // In words.
  bool interleaved = false;                // AWQ puts a word's even codes first.
  uint32_t addend = 0;                     // For each word.
  uint32_t flip = 0;                       // Makes signed codes unsigned.

  uint8_t at(int64_t row, int64_t col) const {
    if (data == nullptr) return 1 << (bits - 1);
    const int shift = 5 - std::countr_zero(static_cast<unsigned>(bits));
    int64_t& packed = packs_rows ? row : col;
    int64_t slot = packed & ((1 << shift) - 1);
    packed >>= shift;
    if (interleaved) slot = slot / 2 + slot % 2 * 4;
    const uint32_t word = formats::u32_at(data + 4 * (row * row_stride + col * col_stride));
    return ((word + addend) ^ flip) >> (slot * bits) & ((1 << bits) - 1);
  }
};

struct IntegerMatrix {
  std::string name;
  std::string_view format;
  int64_t rows, cols, groups;
  Codes codes, zeros;
  Floats scales;
  bool scales_by_group;               // They are [groups, rows].
  const uint8_t* group_of = nullptr;  // An I32 for each column, if the groups are not in order.

  int64_t group_size() const { return cols / groups; }
  int64_t group(int64_t col) const {
    return group_of != nullptr ? formats::u32_at(group_of + 4 * col) : col / group_size();
  }
  float scale(int64_t row, int64_t g) const {
    return scales[scales_by_group ? g * rows + row : row * groups + g];
  }
};

// How far a matrix is from the plainest kind. Each kind can be written as a later one.
enum class Kind : uint8_t { kSymmetric, kAsymmetric, kReordered };

Kind kind_of(const IntegerMatrix& m) {
  if (m.group_of != nullptr) return Kind::kReordered;
  for (int64_t g = 0; g < m.groups && m.zeros.data != nullptr; ++g)
    for (int64_t row = 0; row < m.rows; ++row)
      if (m.zeros.at(row, g) != 1 << (m.zeros.bits - 1)) return Kind::kAsymmetric;
  return Kind::kSymmetric;
}

// Empty if no type has such codes and groups.
std::optional<TensorType> exact_type(const IntegerMatrix& m, Kind kind) {
  if (kind == Kind::kReordered || m.group_size() % kGroupSize != 0) return std::nullopt;
  if (m.codes.bits == 2) return TensorType::Q4_0;
  if (m.codes.bits == 4) return kind == Kind::kSymmetric ? TensorType::Q4_0 : TensorType::Q4_1;
  return kind == Kind::kSymmetric ? std::optional(TensorType::Q8_0) : std::nullopt;
}

void copy_codes(const IntegerMatrix& m, TensorType type, int64_t row, uint8_t* out) {
  const int block_bytes = traits_of(type).block_bytes;
  std::array<uint8_t, kGroupSize> codes{};
  for (int64_t col = 0; col < m.cols; col += kGroupSize, out += block_bytes) {
    for (int i = 0; i < kGroupSize; ++i) codes[i] = m.codes.at(row, col + i);
    const int64_t g = m.group(col);
    write_integers(type, codes.data(), m.zeros.at(row, g), m.scale(row, g), out);
  }
}

void requantise(const IntegerMatrix& m, TensorType type, int64_t row, uint8_t* out) {
  std::vector<std::pair<float, int>> groups(m.groups);
  for (int64_t g = 0; g < m.groups; ++g) groups[g] = {m.scale(row, g), m.zeros.at(row, g)};
  std::vector<float> values(m.cols);
  for (int64_t col = 0; col < m.cols; ++col) {
    // Checked when the file was opened, but it may have been overwritten since.
    const auto& [scale, zero] = groups[std::min(m.group(col), m.groups - 1)];
    values[col] = scale * static_cast<float>(m.codes.at(row, col) - zero);
  }
  write_floats(type, values, out);
}

bool is_words(const StoredTensor& tensor, const Shape& shape) {
  return tensor.type == TensorType::I32 && tensor.source.empty() && tensor.shape == shape;
}

int64_t words(int64_t codes, int bits) { return (codes * bits + 31) / 32; }

// 0 unless so many codes fill so many words.
int bits_for(int64_t codes, int64_t stored_words) {
  for (const int bits : {4, 8, 2})
    if (words(codes, bits) == stored_words) return bits;
  return 0;
}

void read_groups(Repacker& repacker, const StoredTensor& scales, const std::string& order_name,
                 IntegerMatrix& m) {
  repacker.check(m.cols % m.groups == 0, scales, "has groups that do not divide a row");
  const StoredTensor* order = repacker.take(order_name);
  if (order == nullptr) return;
  repacker.check(is_words(*order, {m.cols}), *order, "must hold an I32 for each input");
  for (int64_t col = 0; col < m.cols; ++col) {
    const int64_t g = formats::u32_at(order->data + 4 * col);
    repacker.check(g < m.groups, *order, "names a group that has no scale");
    if (g != col / m.group_size()) m.group_of = order->data;
  }
}

IntegerMatrix read_gptq_or_awq(Repacker& repacker, const StoredTensor& codes,
                               const std::string& stem, bool zeros_less_one) {
  const StoredTensor& scales = repacker.require(stem + "scales", codes);
  const StoredTensor& zeros = repacker.require(stem + "qzeros", codes);
  repacker.check(scales.shape.size() == 2, scales, kMisfit);
  const int64_t groups = scales.shape[0], rows = scales.shape[1];
  const int bits = zeros.shape.size() == 2 ? bits_for(rows, zeros.shape[1]) : 0;
  const int64_t row_words = words(rows, bits);
  repacker.check(bits > 0 && is_words(zeros, {groups, row_words}), zeros, kMisfit);
  const int64_t lines = codes.shape.empty() ? 0 : codes.shape[0];
  const bool awq = bits == 4 && is_words(codes, {lines, row_words});
  repacker.check(awq || is_words(codes, {lines, rows}), codes, kMisfit);

  // The quantisers subtract from whole words, so a zero point of 0 borrows from its neighbour.
  const uint32_t ones = zeros_less_one && !awq ? UINT32_MAX / ((1 << bits) - 1) : 0;
  IntegerMatrix m{.name = stem + "weight",
                  .format = awq ? "AWQ" : "GPTQ",
                  .rows = rows,
                  .cols = awq ? lines : lines * 32 / bits,
                  .groups = groups,
                  .codes = {codes.data, bits, awq, 1, codes.shape[1], awq},
                  .zeros = {zeros.data, bits, true, 1, row_words, awq, ones},
                  .scales = Floats(scales),
                  .scales_by_group = true};
  read_groups(repacker, scales, stem + "g_idx", m);
  return m;
}

// `codes` is packed words, or I8 with no zero points.
IntegerMatrix read_compressed(Repacker& repacker, const StoredTensor& codes,
                              const std::string& stem) {
  repacker.check(codes.shape.size() == 2, codes, "is not a matrix");
  const int64_t rows = codes.shape[0];
  int64_t cols = codes.shape[1];
  Codes packed{codes.data, 8, false, cols / 4, 1, false, 0, 0x80808080};
  if (codes.source.empty()) {
    const StoredTensor& shape = repacker.require(stem + "weight_shape", codes);
    repacker.check(is_words(shape, {2}) || is_words(shape, {2, 2}), shape, "is not two integers");
    cols = formats::u32_at(shape.data + shape.bytes / 2);
    packed = {codes.data, bits_for(cols, codes.shape[1]), false, codes.shape[1], 1};
  }
  repacker.check(packed.bits > 0 && cols % 4 == 0, codes, kMisfit);
  const StoredTensor& scales = repacker.require(stem + "weight_scale", codes);
  repacker.check(scales.shape.size() == 2 && scales.shape[0] == rows, scales,
                 "must hold scales for each row");
  IntegerMatrix m{.name = stem + "weight",
                  .format = "compressed-tensors",
                  .rows = rows,
                  .cols = cols,
                  .groups = scales.shape[1],
                  .codes = packed,
                  .zeros = {.bits = packed.bits},
                  .scales = Floats(scales),
                  .scales_by_group = false};
  if (const StoredTensor* zeros = repacker.take(stem + "weight_zero_point")) {
    repacker.check(is_words(*zeros, {words(rows, packed.bits), m.groups}), *zeros, kMisfit);
    m.zeros = {zeros->data, packed.bits, true, m.groups, 1};
  }
  read_groups(repacker, scales, stem + "weight_g_idx", m);
  return m;
}

}  // namespace

void repack_integers(Repacker& repacker, bool zeros_less_one) {
  std::vector<IntegerMatrix> matrices;
  for (const StoredTensor& tensor : repacker.tensors()) {
    const std::string stem = tensor.name.substr(0, tensor.name.rfind('.') + 1);
    const std::string_view leaf = std::string_view(tensor.name).substr(stem.size());
    if (leaf == "qweight")
      matrices.push_back(read_gptq_or_awq(repacker, tensor, stem, zeros_less_one));
    else if ((leaf == "weight_packed" && tensor.type == TensorType::I32 && tensor.source.empty()) ||
             (leaf == "weight" && tensor.source == "I8" &&
              repacker.take(stem + "weight_scale") != nullptr))
      matrices.push_back(read_compressed(repacker, tensor, stem));
    else
      continue;
    repacker.take(tensor.name);
  }

  // A layer's experts must be of one type, though one that saw no calibration data is in order.
  std::map<int, Kind> kinds;  // By bits.
  for (const IntegerMatrix& m : matrices)
    if (Kind& kind = kinds[m.codes.bits]; kind == Kind::kSymmetric || m.group_of != nullptr)
      kind = kind_of(m);
  for (const IntegerMatrix& m : matrices) {
    const std::optional<TensorType> exact = exact_type(m, kinds[m.codes.bits]);
    const TensorType type = exact.value_or(type_for_floats(m.cols));
    const auto write = exact ? copy_codes : requantise;
    repacker.add({m.name, type, {m.rows, m.cols}, nullptr, 0, m.format},
                 [=](int64_t row, uint8_t* out) { write(m, type, row, out); });
  }
}

}  // namespace tessera::repack
