// The part of a delta net's scan that needs no state, for all chunks at once.
//
// Method    Let D[t][s] be the decay after token s through token t, for s <= t, and B the
//           strengths. What a chunk's tokens write is T (V - decayed K S), and they read it back
//           through P:
//             T = D * (I + B strictly_lower(K K^T))^-1 B,   P = D * Q K^T
// Work      A block for each chunk and key head convolves q and k and multiplies them. A warp for
//           each value head then inverts, with a column in each lane.
// Numerics  The inverse is found by substitution in f32, from the same f16 keys that the scan uses.
//           No entry exceeds 1, however alike the keys. Decays are running products: nothing is
//           divided by one, and no difference of large logarithms is taken.
// Roofline  Bound by memory: a token of 16 and 48 heads reads 16 KB and writes 15 KB.
#pragma once

#include "kernels/arch/gpu/fragments.cuh"
#include "kernels/linear_attention/gpu/delta.cuh"

namespace tessera::gpu::delta {

inline constexpr int kTokenTiles = kChunk / kFragmentRows;
inline constexpr int kKeyTiles = kSize / kFragmentRows;

// A SharedTile with a row for each token of a chunk. Padding spreads its rows over the banks, so
// that every fragment lies at a constant offset from a lane's first.
template <int kHalves>
struct TokenTile {
  static constexpr int kPieces = kHalves * sizeof(uint16_t) / kChunkBytes;
  static constexpr int kChunks = kPieces + 1;
  static constexpr int kBytes = kChunk * kChunks * kChunkBytes;

  uint8_t* data;

  GPU_INLINE static int swizzle(int /*row*/) { return 0; }
  GPU_INLINE uint8_t* at(int row, int chunk) const {
    return data + (row * kChunks + chunk) * kChunkBytes;
  }
  GPU_INLINE uint8_t* half(int row, int col) const { return at(row, 0) + col * sizeof(uint16_t); }
};

using KeyTile = TokenTile<DeltaWorkspace::kKeyHalves>;  // q, then k.

// Where 16 columns of q or k start in a KeyTile.
constexpr int key_chunk(int part, int tile) { return 2 * (part * kKeyTiles + tile); }

template <class MmaTraits>
class Preparation {
 public:
  static constexpr int kWarps = 2 * kTokenTiles * kTokenTiles;

  struct Shared {
    uint8_t keys[KeyTile::kBytes];
    float products[2][kChunk][kChunk + 4];  // Q K^T and K K^T.
    DeltaRates rates[kWarps][kChunk];
  };

  GPU_INLINE Preparation(const DeltaScan& p, const Chunks& span)
      : p_(p),
        span_(span),
        first_token_(span.first_token(blockIdx.y)),
        key_head_(blockIdx.x % p.net.shape.key_heads) {}

  // How many blocks each key head has. Each takes as many of its value heads as it has warps.
  static constexpr int key_head_blocks(DeltaShape shape) { return ceil_div(shape.group(), kWarps); }

  GPU_INLINE void run() const {
    const DeltaShape shape = p_.net.shape;
    const int member = blockIdx.x / shape.key_heads * kWarps + warp_id();
    const bool inverts = member < shape.group();
    const int head = value_head(inverts ? member : 0);
    Convolution<4, kWarpTokens> convolution(p_, span_, head, part(), 4 * lane_id());
    await_inputs();
    convolution.fetch(first_token_ + warp_id() / 2 * kWarpTokens);
    if (inverts) shared().rates[warp_id()][lane_id()] = rates_of(head);
    normalise(convolution);
    __syncthreads();
    multiply();
    __syncthreads();
    if (inverts) invert(head);
  }

 private:
  static constexpr int kWarpTokens = 2 * kChunk / kWarps;
  static_assert(kChunk == kWarp);

  GPU_INLINE static Shared& shared() { return *reinterpret_cast<Shared*>(dynamic_shared()); }
  GPU_INLINE static int part() { return warp_id() % 2; }

  // Value head number `member` among those that read this block's key head.
  GPU_INLINE int value_head(int member) const {
    const DeltaShape shape = p_.net.shape;
    return p_.net.heads == DeltaNet::Heads::kTiled ? member * shape.key_heads + key_head_
                                                   : key_head_ * shape.group() + member;
  }

  // The chunk's first row in the workspace's arrays.
  GPU_INLINE ptrdiff_t first_row(int head) const {
    return static_cast<ptrdiff_t>(head) * p_.out.rows + span_.row + first_token_;
  }

  // The rates of this lane's token. One outside the span changes nothing.
  GPU_INLINE DeltaRates rates_of(int head) const {
    const int token = first_token_ + lane_id();
    if (!span_.has(token)) return {};

    const int row = span_.row + token;
    return delta_rates(p_.net.decay_rate[head],
                       p_.inputs.alpha.row(row)[head] + p_.net.decay_bias[head],
                       p_.inputs.beta.row(row)[head]);
  }

  GPU_INLINE void normalise(const Convolution<4, kWarpTokens>& convolution) const {
    const int first = warp_id() / 2 * kWarpTokens;
    const int col = part() * kSize + 4 * lane_id();
    const bool first_block = static_cast<int>(blockIdx.x) == key_head_;
    uint16_t* out =
        p_.workspace.keys + (first_row(key_head_) + first) * DeltaWorkspace::kKeyHalves + col;
#pragma unroll
    for (int i = 0; i < kWarpTokens; ++i) {
      float x[4];
      float squares = 0;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        x[j] = convolution.result(i, j);
        squares = fmaf(x[j], x[j], squares);
      }
      const float gain = rsqrtf(warp_reduce(squares, Sum{}) + p_.net.norm.eps);
      const uint2 halves{pack_halves(gain * x[0], gain * x[1]),
                         pack_halves(gain * x[2], gain * x[3])};
      store(KeyTile{shared().keys}.half(first + i, col), halves);
      store_if(first_block && span_.has(first_token_ + first + i),
               reinterpret_cast<float2*>(out + i * DeltaWorkspace::kKeyHalves),
               bits_as<float2>(halves));
    }
  }

  GPU_INLINE static void multiply() {
    const KeyTile keys{shared().keys};
    const int row = warp_id() / 2 / kTokenTiles * kFragmentRows;
    const int col = warp_id() / 2 % kTokenTiles * kFragmentRows;
    Sums<float> sums{};
#pragma unroll
    for (int i = 0; i < kKeyTiles; ++i)
      MmaTraits::multiply(sums, MmaTraits::load_left(keys, row, key_chunk(part(), i)),
                          MmaTraits::load_right(keys, col, key_chunk(kDeltaKey, i)));
#pragma unroll
    for (int e = 0; e < kLaneSums; e += 2)
      store(&shared().products[part()][row + MmaTraits::row(e)][col + MmaTraits::col(e)],
            float2{sums.at[e], sums.at[e + 1]});
  }

  GPU_INLINE void invert(int head) const {
    const int s = lane_id();
    uint16_t* out = p_.workspace.mixes + first_row(head) * DeltaWorkspace::kMixHalves + s;
    float solved[kChunk];
    float since_start = 1;
    float since_own = 0;  // D[t][s]
#pragma unroll
    for (int t = 0; t < kChunk; ++t) {
      float rest = t == s ? 1 : 0;
#pragma unroll
      for (int j = 0; j < t; j += 4) {
        const auto alike = load<Columns<4>>(&shared().products[kDeltaKey][t][j]);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          if (j + i < t) rest = fmaf(-alike.at[i], solved[j + i], rest);
      }
      const auto [decay, strength] = shared().rates[warp_id()][t];
      solved[t] = strength * rest;
      if (t <= s) since_start *= decay;
      since_own = t == s ? 1 : since_own * decay;
      const bool wanted = span_.has(first_token_ + t);
      uint16_t* row = out + t * DeltaWorkspace::kMixHalves;
      store_if(wanted, row, to_half(since_own * solved[t]));
      store_if(wanted, row + kChunk, to_half(since_own * shared().products[kDeltaQuery][t][s]));
    }
    if (span_.has(first_token_ + s))
      store(p_.workspace.decays + 2 * (first_row(head) + s), float2{since_start, since_own});
  }

  const DeltaScan& p_;
  const Chunks& span_;
  int first_token_, key_head_;
};

template <class MmaTraits>
__global__ void __launch_bounds__(Preparation<MmaTraits>::kWarps* kWarp, 3)
    delta_prepare_kernel(DeltaScan p) {
  start_next_kernel();
  const Chunks span{p.spans[blockIdx.z]};
  if (static_cast<int>(blockIdx.y) >= span.count()) return await_inputs();
  Preparation<MmaTraits>(p, span).run();
}

}  // namespace tessera::gpu::delta
