// A delta net's scan over chunks of 32 tokens, on the matrix units.
//
// Method    With T and P from delta_prepare.cuh, and decays a since the chunk's start and b until
//           its end:
//             U = T (V - a K S),   O = a Q S + P U,   S = a[last] S + K^T (b U)
// Work      A block for each span and half of a value head. Everything is transposed, so that a
//           warp has 16 values' rows of S, and each MMA's sums are the next one's left operand: the
//           four warps that multiply exchange nothing. Four more bring in the chunks to come,
//           convolve v and store the results. There is one barrier for each chunk.
// Numerics  S stays in f32, and is rounded to f16 only to be read.
// Roofline  A warp's chunk is 56 MMAs, each with 512 bytes from shared memory. That bounds a block
//           at about 1,200 cycles a chunk, or 45 us for 2,048 tokens.
#pragma once

#include <algorithm>

#include "kernels/linear_attention/gpu/delta_prepare.cuh"

namespace tessera::gpu::delta {

inline constexpr int kBlockValues = 64;
inline constexpr int kTeamThreads = kBlockValues / kFragmentRows * kWarp;

// A row is a token's values, or its rows of T and P.
using NarrowTile = TokenTile<kBlockValues>;
static_assert(DeltaWorkspace::kMixHalves == kBlockValues);

// Tokens outside the span are zeros here.
struct Stage {
  uint8_t keys[KeyTile::kBytes];
  uint8_t mixes[NarrowTile::kBytes];
  float since_start[kChunk];
  float until_end[kChunk];
};

template <class MmaTraits>
struct ScanShared {
  static constexpr int kStages = (MmaTraits::kSharedBytes - 4 * NarrowTile::kBytes) / sizeof(Stage);

  Stage stages[kStages];
  uint8_t value_tiles[2][NarrowTile::kBytes];
  uint8_t answer_tiles[2][NarrowTile::kBytes];

  GPU_INLINE static ScanShared& get() { return *reinterpret_cast<ScanShared*>(dynamic_shared()); }
  GPU_INLINE static Stage& stage(unsigned chunk) { return get().stages[chunk % kStages]; }
  GPU_INLINE static NarrowTile values(unsigned chunk) { return {get().value_tiles[chunk % 2]}; }
  GPU_INLINE static NarrowTile answers(unsigned chunk) { return {get().answer_tiles[chunk % 2]}; }
};

GPU_INLINE int own_head() { return blockIdx.x / (kSize / kBlockValues); }
GPU_INLINE int first_value() { return blockIdx.x % (kSize / kBlockValues) * kBlockValues; }

// The producer warps, which move data.
template <class MmaTraits>
class Carrier {
 public:
  GPU_INLINE Carrier(const DeltaScan& p, const Chunks& span)
      : p_(p),
        span_(span),
        convolution_(p, span, own_head(), kDeltaValue, first_value() + 2 * lane_id()),
        key_row_(static_cast<ptrdiff_t>(p.net.key_head(own_head())) * p.out.rows + span.row),
        value_row_(static_cast<ptrdiff_t>(own_head()) * p.out.rows + span.row) {}

  GPU_INLINE void begin() {
    fetch_values(0);
#pragma unroll 1
    for (int chunk = 0; chunk < kAhead - 1; ++chunk) copy(chunk);
  }

  // Loads later chunks and stores the previous one, while the other warps multiply `chunk`.
  GPU_INLINE void work_beside(int chunk) {
    copy(chunk + kAhead);
    if (chunk + 1 < span_.count()) {
      convolve(chunk + 1);
      fetch_values(chunk + 2);
    }
    if (chunk > 0) carry_out(chunk - 1);
    await_copies<kAhead - 1>();
  }

 private:
  using Shared = ScanShared<MmaTraits>;
  static constexpr int kAhead = Shared::kStages - 1;
  static constexpr int kWarpTokens = kChunk * kWarp / kTeamThreads;

  // Addresses that were kept from chunk to chunk would take the registers of S.
  GPU_INLINE static int thread() { return pinned<unsigned>(threadIdx.x) % kTeamThreads; }
  GPU_INLINE static int own_token() { return thread() / kWarp * kWarpTokens; }

  // Calls visit(token in the chunk, 16-byte piece) for this thread's share of a tile.
  template <class Tile, class Visit>
  GPU_INLINE static void for_each_piece(Visit visit) {
#pragma unroll
    for (int row = 0; row < kChunk; row += kTeamThreads / Tile::kPieces)
      visit(row + thread() / Tile::kPieces, thread() % Tile::kPieces);
  }

  template <class Tile>
  GPU_INLINE void copy_tile(Tile tile, const uint16_t* rows, int first) const {
    for_each_piece<Tile>([&](int row, int piece) {
      copy_async(tile.at(row, piece), rows + 8 * (row * Tile::kPieces + piece),
                 span_.has(first + row));
    });
  }

  GPU_INLINE void copy(int chunk) const {
    if (chunk < span_.count()) {
      Stage& stage = Shared::stage(chunk);
      const int first = span_.first_token(chunk);
      const DeltaWorkspace& workspace = p_.workspace;
      copy_tile(KeyTile{stage.keys}, workspace.keys + (key_row_ + first) * workspace.kKeyHalves,
                first);
      copy_tile(NarrowTile{stage.mixes},
                workspace.mixes + (value_row_ + first) * workspace.kMixHalves, first);
      if (const int row = thread() / 2; row < kChunk)
        copy_word_async((thread() % 2 == 0 ? stage.since_start : stage.until_end) + row,
                        workspace.decays + 2 * (value_row_ + first) + thread(),
                        span_.has(first + row));
    }
    commit_copies();
  }

  // A chunk takes less time than a read from memory, so later ones are prefetched into L2.
  GPU_INLINE void fetch_values(int chunk) {
    constexpr int kPrefetched = 3;
    convolution_.fetch(span_.first_token(chunk) + own_token());
    const int token =
        span_.first_token(chunk + kPrefetched) + own_token() + lane_id() % kWarpTokens;
    if (token < span_.tokens) prefetch(convolution_.inputs().address(token));
  }

  GPU_INLINE void convolve(int chunk) const {
#pragma unroll
    for (int i = 0; i < kWarpTokens; ++i)
      store(Shared::values(chunk).half(own_token() + i, 2 * lane_id()),
            pack_halves(convolution_.result(i, 0) / kDeltaScale,
                        convolution_.result(i, 1) / kDeltaScale));
  }

  GPU_INLINE void carry_out(int chunk) const {
    const int first = span_.first_token(chunk);
    for_each_piece<NarrowTile>([&](int row, int piece) {
      if (span_.has(first + row))
        store(p_.out.row(span_.row + first + row) + own_head() * kSize + first_value() + 8 * piece,
              load<uint4>(Shared::answers(chunk).at(row, piece)));
    });
  }

  const DeltaScan& p_;
  const Chunks& span_;
  Convolution<2, kWarpTokens> convolution_;
  ptrdiff_t key_row_, value_row_;  // Of the span's first token, in the workspace's arrays.
};

// One of the warps that multiply.
template <class MmaTraits>
class Scanner {
 public:
  GPU_INLINE void read(const DeltaHead& head) {
    for_each_pair([&](int tile, int e, int offset) {
      const float2 pair = load<float2>(head.memory + offset);
      memory_[tile].at[e] = pair.x / kDeltaScale;
      memory_[tile].at[e + 1] = pair.y / kDeltaScale;
    });
  }

  GPU_INLINE void write(DeltaHead& head) const {
    for_each_pair([&](int tile, int e, int offset) {
      store(head.memory + offset,
            float2{memory_[tile].at[e] * kDeltaScale, memory_[tile].at[e + 1] * kDeltaScale});
    });
  }

  // `last` is the last of the chunk's tokens that the span has.
  GPU_INLINE void advance(int chunk, int last) {
    Stage& stage = Shared::stage(chunk);
    const KeyTile keys{stage.keys};
    const NarrowTile mixes{stage.mixes};
    Tokens errors, recalled, answers, updates;
    errors.transpose(Shared::values(chunk));
#pragma unroll
    for (int i = 0; i < kKeyTiles; ++i) {
      const Fragment memory = MmaTraits::left_from(memory_[i]);
      recalled.add(memory, keys, key_chunk(kDeltaKey, i));
      answers.add(memory, keys, key_chunk(kDeltaQuery, i));
    }
    for_each_sum(stage.since_start, [&](int tile, int e, float decay) {
      errors.at[tile].at[e] -= decay * recalled.at[tile].at[e];
      answers.at[tile].at[e] *= decay;
    });
    updates.add_causal(errors, mixes, 0);
    answers.add_causal(updates, mixes, 2 * kTokenTiles);
    for_each_sum(stage.until_end,
                 [&](int tile, int e, float decay) { updates.at[tile].at[e] *= decay; });
    remember(stage.since_start[last], updates, keys);
    answers.put(Shared::answers(chunk));
  }

 private:
  using Shared = ScanShared<MmaTraits>;
  using Fragment = typename MmaTraits::Fragment;

  // This warp's values, for each token of a chunk.
  struct Tokens {
    Sums<float> at[kTokenTiles] = {};

    GPU_INLINE void add(const Fragment& left, KeyTile tile, int chunk) {
#pragma unroll
      for (int t = 0; t < kTokenTiles; ++t)
        MmaTraits::multiply(at[t], left, MmaTraits::load_right(tile, t * kFragmentRows, chunk));
    }

    // Adds x, mixed by the lower triangle that starts at `chunk`.
    GPU_INLINE void add_causal(const Tokens& x, NarrowTile tile, int chunk) {
#pragma unroll
      for (int s = 0; s < kTokenTiles; ++s) {
        const Fragment left = MmaTraits::left_from(x.at[s]);
#pragma unroll
        for (int t = s; t < kTokenTiles; ++t)
          MmaTraits::multiply(at[t], left,
                              MmaTraits::load_right(tile, t * kFragmentRows, chunk + 2 * s));
      }
    }

    // An MMA with the identity transposes the tile.
    GPU_INLINE void transpose(NarrowTile tile) {
      Sums<float> identity;
#pragma unroll
      for (int e = 0; e < kLaneSums; ++e)
        identity.at[e] = MmaTraits::row(e) == MmaTraits::col(e) ? 1 : 0;
#pragma unroll
      for (int t = 0; t < kTokenTiles; ++t)
        MmaTraits::multiply(at[t], MmaTraits::left_from(identity),
                            MmaTraits::load_right(tile, t * kFragmentRows, 2 * warp_id()));
    }

    GPU_INLINE void put(NarrowTile tile) const {
#pragma unroll
      for (int e = 0; e < kLaneSums; ++e) {
#pragma unroll
        for (int t = 0; t < kTokenTiles; ++t)
          store(tile.half(t * kFragmentRows + MmaTraits::col(e),
                          warp_id() * kFragmentRows + MmaTraits::row(e)),
                to_half(at[t].at[e]));
      }
    }
  };

  // Calls visit(tile, e, the token's factor) for the sums of a Tokens.
  template <class Visit>
  GPU_INLINE static void for_each_sum(const float* factors, Visit visit) {
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
#pragma unroll
      for (int e = 0; e < kLaneSums; e += 2) {
        const float2 pair = load<float2>(factors + tile * kFragmentRows + MmaTraits::col(e));
        visit(tile, e, pair.x);
        visit(tile, e + 1, pair.y);
      }
    }
  }

  // Calls visit(tile, e, where sums e and e + 1 lie in DeltaHead::memory).
  template <class Visit>
  GPU_INLINE static void for_each_pair(Visit visit) {
#pragma unroll
    for (int e = 0; e < kLaneSums; e += 2) {
      const int value = first_value() + warp_id() * kFragmentRows + MmaTraits::row(e);
#pragma unroll
      for (int tile = 0; tile < kKeyTiles; ++tile)
        visit(tile, e, value * kSize + MmaTraits::col(e) + tile * kFragmentRows);
    }
  }

  GPU_INLINE void remember(float decay, const Tokens& updates, KeyTile keys) {
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t) {
      const Fragment left = MmaTraits::left_from(updates.at[t]);
#pragma unroll
      for (int i = 0; i < kKeyTiles; ++i) {
#pragma unroll
        for (float& sum : memory_[i].at) sum *= t == 0 ? decay : 1;
        MmaTraits::multiply(
            memory_[i], left,
            MmaTraits::load_right_transposed(keys, t * kFragmentRows, key_chunk(kDeltaKey, i)));
      }
    }
  }

  Sums<float> memory_[kKeyTiles] = {};
};

// Writes this block's columns of the convolution state. The span's own go last, as a checkpoint may
// need what they replace.
GPU_INLINE void keep_tails(const DeltaScan& p, const Chunks& span) {
  const int part = threadIdx.x / kBlockValues;
  const int col = first_value() + threadIdx.x % kBlockValues;
  if (part >= kDeltaParts) return;
  const ConvInputs<1> inputs(p, span, own_head(), part, col);
  for (int i = span.first_checkpoint; i <= span.end_checkpoint; ++i) {
    const StateCheckpoint checkpoint =
        i < span.end_checkpoint ? p.checkpoints[i]
                                : StateCheckpoint{span.position + span.tokens, span.state};
    float tail[kDeltaTail];
#pragma unroll
    for (int j = 0; j < kDeltaTail; ++j)
      tail[j] = inputs[checkpoint.position - span.position - kDeltaTail + j].at[0];
#pragma unroll
    for (int j = 0; j < kDeltaTail; ++j)
      delta_head(p.state, checkpoint.state_slot, own_head()).tails[part][j][col] = tail[j];
  }
}

template <class MmaTraits>
__global__ void __launch_bounds__(2 * kTeamThreads, 1) delta_scan_kernel(DeltaScan p) {
  start_next_kernel();
  const Chunks span{p.spans[blockIdx.y]};
  const bool carries = threadIdx.x >= kTeamThreads;
  Carrier<MmaTraits> carrier(p, span);
  Scanner<MmaTraits> scanner;
  if (!carries && span.position > 0) scanner.read(delta_head(p.state, span.state, own_head()));
  int checkpoint = span.first_checkpoint;
  await_inputs();

  if (carries) carrier.begin();
  for (int chunk = -1; chunk <= span.count(); ++chunk) {
    if (carries) {
      carrier.work_beside(chunk);
    } else if (chunk == span.count()) {
      scanner.write(delta_head(p.state, span.state, own_head()));
    } else if (chunk >= 0) {
      const StateCheckpoint next =
          checkpoint < span.end_checkpoint ? p.checkpoints[checkpoint] : StateCheckpoint{};
      const int first = span.first_token(chunk);
      scanner.advance(chunk, min(span.tokens - first, kChunk) - 1);
      if (next.position == span.position + first + kChunk) {
        scanner.write(delta_head(p.state, next.state_slot, own_head()));
        ++checkpoint;
      }
    }
    __syncthreads();
  }
  keep_tails(p, span);
}

template <class MmaTraits>
void scan(Stream& stream, const DeltaScan& p) {
  using Prepare = Preparation<MmaTraits>;
  static_assert(std::max(sizeof(typename Prepare::Shared), sizeof(ScanShared<MmaTraits>)) <=
                MmaTraits::kSharedBytes);
  const DeltaShape shape = p.net.shape;
  stream.note("delta/chunked");
  stream.launch(
      delta_prepare_kernel<MmaTraits>,
      {dim3(shape.key_heads * Prepare::key_head_blocks(shape), p.max_chunks, p.span_count),
       Prepare::kWarps * kWarp, sizeof(typename Prepare::Shared)},
      p);
  stream.launch(delta_scan_kernel<MmaTraits>,
                {dim3(shape.value_width() / kBlockValues, p.span_count), 2 * kTeamThreads,
                 sizeof(ScanShared<MmaTraits>)},
                p);
}

}  // namespace tessera::gpu::delta
