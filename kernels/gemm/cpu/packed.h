// Weights as the SIMD GEMMs read them: a vector's lanes are different rows, so no sum crosses
// lanes. Nothing is requantised.
//
// A part is padded with zeros to strips of kStripRows rows, and a strip is a few panels.
// Floats     A panel has 2 * lanes rows: [column][row], in the file's type.
// Quantised  A panel has `lanes` rows and is a run of the format's blocks:
//              block  d[lane], dmin[lane] if the format has minimums, then its groups
//              group  scale bytes [0 to 2][lane], then a vector for each bit of a code
//            Unpacked, vector v of a group has codes 4v to 4v + 3 of each row. They are stored in
//            planes of 8, 4, 2 and 1 bits, the widest holding the lowest bits. A plane of w bits is
//            w vectors, and has v's share in its vector v % w, from bit v / w * w of each byte.
// Codebooks  The codes stay indices, and the GEMM gathers their entries:
//              block  d[lane], words[lane] of the groups' 4-bit scales, words[lane] of the indices'
//                     high bits, then its groups
//              group  vectors of the indices' low bytes, and a 1-bit plane of signs
//            Where an entry's weights share one sign, that is the highest bit of its index instead.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>
#include <vector>

#include "kernels/device/cpu/kernel_set.h"
#include "kernels/device/device.h"
#include "kernels/quant/blocks.h"

namespace tessera::cpu {

inline constexpr int kStripRows = 32;
inline constexpr int kGroupVectors = kGroupSize / 4;

struct BlockLayout {
  constexpr explicit BlockLayout(TensorType type) {
    using enum TensorType;
    bits = levels_of(type).bits;
    groups = traits_of(type).block_weights / kGroupSize;
    has_min = type == Q4_1 || type == Q5_1 || type == Q2_K || type == Q4_K || type == Q5_K;
    fp8 = type == ROCmFP2 || type == ROCmFP3 || type == ROCmFP4 || type == FP4_FAST;
    halves = type == Q2_K || type == Q3_K || type == Q6_K || type == IQ2_XS || type == IQ2_S ||
             type == IQ1_M || (fp8 && type != FP4_FAST);
    d_type = type == MXFP4 ? BF16 : F16;
    d_bytes = fp8 ? 0 : 2;
    switch (type) {
      case IQ1_S:
      case IQ1_M: set_codebook(4, 4, 0.125F); break;
      case IQ2_XXS: set_codebook(4, 0, 0.125F); break;
      case IQ2_XS: set_codebook(4, 1, 0.125F); break;
      case IQ2_S: set_codebook(4, 2, 0.125F); break;
      case IQ3_XXS: set_codebook(8, 0, 0.25F); break;
      case IQ3_S: set_codebook(8, 1, 1); break;
      default:
        if (fp8 || groups == 8) scale_bytes = halves || has_min ? 2 : 1;
    }
  }

  // With a codebook: the bits that each of the eight groups has in its block's header.
  constexpr size_t group_scale_bits() const { return entries == 0 ? 0 : halves ? 8 : 4; }
  constexpr size_t group_high_bits() const { return entries * high_bits; }
  constexpr bool shares_signs() const { return high_bits == 4; }

  // For one row.
  constexpr size_t header_bytes() const {
    return d_bytes + (has_min ? 2 : group_scale_bits() + group_high_bits());
  }
  constexpr size_t code_bytes() const {
    return entries > 0 ? entries + (shares_signs() ? 0 : 4) : size_t{4} * bits;
  }
  constexpr size_t group_bytes() const { return scale_bytes + code_bytes(); }
  constexpr size_t block_bytes() const { return header_bytes() + groups * group_bytes(); }

  int bits = 0;
  int groups = 0;  // In a block.
  bool has_min = false;
  // Each half of a group has a scale: without a codebook, a signed byte or scale | min << 4.
  // Otherwise the group has a byte for its scale and one for its minimum.
  bool halves = false;
  bool fp8 = false;      // The scale bytes are the file's E4M3 ones, and there is no d.
  size_t entries = 0;    // Of a codebook, in a group.
  size_t high_bits = 0;  // Of an index.
  TensorType d_type = TensorType::F16;  // A type that holds d / d_factor exactly. dmin is f16.
  float d_factor = 1;
  size_t d_bytes = 0;
  size_t scale_bytes = 0;

 private:
  constexpr void set_codebook(size_t count, size_t bits_above_byte, float factor) {
    entries = count;
    high_bits = bits_above_byte;
    d_factor = factor;
  }
};

// Calls visit(std::integral_constant<TensorType, type>()).
template <class Visit>
void visit_type(TensorType type, const Visit& visit) {
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    ((type == kTensorTypes[kIndex].type
          ? visit(std::integral_constant<TensorType, kTensorTypes[kIndex].type>())
          : void()),
     ...);
  }(std::make_index_sequence<std::size(kTensorTypes)>());
}

struct Strip {
  TensorType type;
  int first_row;  // Among the rows of all parts.
  int rows;
  uint8_t* data;
};

class PackedMatrix final : public CpuMatrix {
 public:
  PackedMatrix(std::span<const HostMatrix> parts, Form form, int lanes, ThreadPool& pool);

  size_t bytes() const override { return bytes_; }
  void read_row(int row, float* out) const override;

  std::span<const Strip> strips() const { return strips_; }
  bool has_quantised() const { return has_quantised_; }

 private:
  size_t lanes_;
  size_t bytes_ = 0;
  bool has_quantised_ = false;
  Buffer memory_;
  std::vector<Strip> strips_;
};

}  // namespace tessera::cpu
