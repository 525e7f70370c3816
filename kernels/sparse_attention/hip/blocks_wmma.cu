// Block scores and gathered attention on WMMA.
#include <type_traits>

#include "kernels/arch/hip/wmma.cuh"
#include "kernels/sparse_attention/gpu/attention_gathered.cuh"
#include "kernels/sparse_attention/gpu/block_scores.cuh"

namespace tessera::gpu {

// A lane holds two chunks of one row, one for each fragment, and the other half of the wave the
// other two. That is how RDNA 4 takes them. RDNA 3's lanes trade, rather than load all twice.
template <class MmaTraits>
struct WmmaSlabs : MmaTraits {
  using Fragment = typename MmaTraits::Fragment;
  static constexpr bool kRepeats = std::is_same_v<MmaTraits, Rdna3>;
  static constexpr int kSlabsAhead = 4;

  // RDNA 3 alternates A's rows between the halves of the wave.
  GPU_INLINE static int right_row(int /*piece*/) {
    return kRepeats ? lane_id() % 2 * 8 + lane_id() % 16 / 2 : lane_id() % 16;
  }
  GPU_INLINE static int chunk(int piece) { return 2 * piece + MmaTraits::wave_half(); }
  GPU_INLINE static int column(int index, int e) {
    return index * kFragmentRows + MmaTraits::col(e);
  }

  GPU_INLINE static Piece load_piece(const void* address) { return load_words(address); }
  GPU_INLINE static Piece left_share(const Slab& slab, int index) { return slab.pieces[index]; }
  GPU_INLINE static Fragment right(const Slab& slab, int index) {
    return whole(slab.pieces[index]);
  }

  GPU_INLINE static Fragment whole(Piece share) {
    if constexpr (kRepeats) {
      Fragment both;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t own = pinned(share.at[i]);
        const uint32_t other = amd::swap_halves(own);
        both.first.at[i] = MmaTraits::wave_half() == 0 ? own : other;
        both.second.at[i] = MmaTraits::wave_half() == 0 ? other : own;
      }
      return both;
    } else {
      return share;
    }
  }

  // Each lane's sums are one column of `right`: the one that it has to hold as a right operand.
  GPU_INLINE static Fragment transposed(Fragment right) {
    Words<sizeof(Fragment) / sizeof(uint32_t)> identity;
    int first = kRepeats ? 0 : kPieceColumns * MmaTraits::wave_half();
#pragma unroll
    for (uint32_t& pair : identity.at) {
      pair = identity_pair(right_row(0), first);
      first += 2;
    }
    Sums<float> sums = {};
    MmaTraits::multiply(sums, bits_as<Fragment>(identity), right);
    return MmaTraits::left_from(sums);
  }
};

template <class MmaTraits>
const BlockKernels* wmma_blocks() {
  static const BlockKernels kKernels{score_blocks<WmmaSlabs<MmaTraits>>,
                                     gathered_kernel_for<WmmaSlabs<MmaTraits>>};
  return &kKernels;
}

const BlockKernels* rdna3_blocks() { return wmma_blocks<Rdna3>(); }
const BlockKernels* rdna4_blocks() { return wmma_blocks<Rdna4>(); }

}  // namespace tessera::gpu
