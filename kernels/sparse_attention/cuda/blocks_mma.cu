// Block scores and gathered attention on mma.sync.
#include "kernels/arch/cuda/mma.cuh"
#include "kernels/sparse_attention/gpu/attention_gathered.cuh"
#include "kernels/sparse_attention/gpu/block_scores.cuh"

namespace tessera::gpu {
namespace {

// Lane 4g + t holds chunk t of rows g and g + 8, and each fragment takes half of either.
struct MmaSlabs : Mma {
  static constexpr int kSlabsAhead = 8;

  GPU_INLINE static int right_row(int piece) { return lane_id() / 4 + 8 * piece; }
  GPU_INLINE static int chunk(int /*piece*/) { return lane_id() % 4; }
  GPU_INLINE static int column(int index, int e) {
    return lane_id() % 4 * kPieceColumns + 4 * index + e / 4 * 2 + e % 2;
  }

  GPU_INLINE static Piece load_piece(const void* address) {
    return bits_as<Piece>(load<uint4>(address));
  }

  GPU_INLINE static Fragment right(const Slab& slab, int index) {
    const auto& [upper, lower] = slab.pieces;
    return {upper.at[2 * index], upper.at[2 * index + 1], lower.at[2 * index],
            lower.at[2 * index + 1]};
  }

  GPU_INLINE static Piece left_share(const Slab& slab, int index) {
    const Fragment words = right(slab, index);
    return {{words.x, words.z, words.y, words.w}};
  }

  GPU_INLINE static Fragment whole(Piece share) { return bits_as<Fragment>(share); }

  GPU_INLINE static Fragment transposed(Fragment right) {
    const uint2 upper = times_identity(right.x, right.y);
    const uint2 lower = times_identity(right.z, right.w);
    return {upper.x, lower.x, upper.y, lower.y};
  }

 private:
  // With sums in f16, which come as an operand's registers.
  GPU_INLINE static uint2 times_identity(uint32_t b0, uint32_t b1) {
    const uint32_t diagonal = identity_pair(lane_id() / 4, lane_id() % 4 * 2);
    uint2 d;
    asm("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 "
        "{%0, %1}, {%2, %3, %3, %2}, {%4, %5}, {%3, %3};"
        : "=r"(d.x), "=r"(d.y)
        : "r"(diagonal), "r"(0), "r"(b0), "r"(b1));
    return d;
  }
};

}  // namespace

const BlockKernels* mma_blocks() {
  static constexpr BlockKernels kKernels{score_blocks<MmaSlabs>, gathered_kernel_for<MmaSlabs>};
  return &kKernels;
}

}  // namespace tessera::gpu
