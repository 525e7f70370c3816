// The prefill GEMM on Hopper: weights are dequantised in registers, into wgmma's A.
//
// Work      One persistent block on each multiprocessor takes jobs of 128 rows x kTokens tokens.
//           A producer warp keeps two rings full: packed slabs, and activations by TMA. Each of two
//           warpgroups dequantises its next round of tiles while the previous ones are multiplied.
// Numerics  f16 weights and activations, f32 sums. There is no split-K, so all shapes give the same
//           bits.
// Roofline  At 256 tokens a tile keeps the tensor cores busy for 512 cycles and takes a warp about
//           80 instructions to dequantise: the bound is the f16 rate, as with unquantised weights.
#include <algorithm>
#include <utility>

#include "kernels/arch/hopper/tma.cuh"
#include "kernels/arch/hopper/wgmma.cuh"
#include "kernels/device/cuda/kernels.h"
#include "kernels/encoder/gpu/nonlinearity.cuh"
#include "kernels/gemm/gpu/epilogue.cuh"
#include "kernels/quant/gpu/tiles.cuh"

namespace tessera::gpu {
namespace {

constexpr int kStrips = kPanelRows / kTileRows;  // One for each consumer warp.
constexpr int kThreads = 3 * kWarpgroup;
constexpr int kMaxStages = 8;

// Tiles between two visits to the rings. Jobs of few tokens would otherwise wait on their latency.
constexpr int round_tiles(int tokens) { return tokens <= 64 ? 4 : 256 / tokens; }

struct Part {
  Segment segment;
  int slab_tiles, slab_bytes;  // Of one stage: slabs shorter than a round are copied together.
  int first_panel;             // Among all parts.
};

struct Problem {
  CUtensorMap tokens;
  HalfRows x;
  Output out;
  BiasedOutput biased;  // In place of `out`, if it has values.
  Part parts[kLaunchSegments];
  int panels, token_blocks;
  int token_stages, slab_stages;
  int slab_capacity;  // For one strip in one stage.
};

struct Job {
  const Part& part;
  int token, panel;
  int tiles;
};

struct alignas(1024) Rings {
  Ring<kMaxStages> tokens, slabs;
};

// Shared memory holds the rings' barriers, then the activations' stages, then the slabs'.
template <int kTokens>
struct Shared {
  static constexpr int kBoxBytes = kTokens * kPanelRowBytes;
  static constexpr int kTokenBytes = round_tiles(kTokens) * kBoxBytes;

  GPU_INLINE static Rings& rings() { return *reinterpret_cast<Rings*>(aligned_shared()); }
  GPU_INLINE static uint8_t* tokens(int slot) {
    return aligned_shared() + sizeof(Rings) + slot * kTokenBytes;
  }
  GPU_INLINE static uint8_t* slab(const Problem& p, int slot, int strip) {
    return tokens(p.token_stages) + (slot * kStrips + strip) * p.slab_capacity;
  }
};

// Calls visit(job) for this block's jobs, in an order in which concurrent blocks share their
// weights.
template <int kTokens, class Visit>
GPU_INLINE void for_each_job(const Problem& p, Visit visit) {
  for (int index = blockIdx.x; index < p.token_blocks * p.panels; index += gridDim.x) {
    const int panel = index / p.token_blocks;
    const Part& part =
        p.parts[(panel >= p.parts[1].first_panel) + (panel >= p.parts[2].first_panel)];
    visit(Job{.part = part,
              .token = index % p.token_blocks * kTokens,
              .panel = panel - part.first_panel,
              .tiles = part.segment.col_tiles});
  }
}

// Prefetches the output: the job is nearly over, and will add to rows that left L2 long ago.
template <int kTokens>
GPU_INLINE void prefetch_output(const Problem& p, const Job& job) {
  const int row = min(job.panel * kPanelRows + lane_id() % 4 * 32, job.part.segment.rows - 1);
  for (int token = job.token + lane_id() / 4; token < min(job.token + kTokens, p.x.rows);
       token += 8)
    prefetch(p.out.data + static_cast<size_t>(token) * p.out.stride + job.part.segment.first_row +
             row);
}

template <int kTokens>
GPU_INLINE void produce_slabs(const Problem& p) {
  using S = Shared<kTokens>;
  Cursor at;
  for_each_job<kTokens>(p, [&](const Job& job) {
    const Part& part = job.part;
    const uint8_t* strip = part.segment.strip(job.panel * kStrips + lane_id() % kStrips);
    int offset = 0;
    for (int tile = 0; tile < job.tiles; tile += part.slab_tiles, offset += part.slab_bytes) {
      const int bytes = min(part.segment.strip_bytes - offset, part.slab_bytes);
      Barrier& full = S::rings().slabs.acquire(at);
      if (lane_id() == 0) full.arrive_expecting(kStrips * bytes);
      __syncwarp();
      if (lane_id() < kStrips)
        copy_bulk(S::slab(p, at.slot, lane_id()), strip + offset, bytes, full);
      at.advance(p.slab_stages);
    }
    if (p.out.mode == Output::Mode::kAdd) prefetch_output<kTokens>(p, job);
  });
}

template <int kTokens>
GPU_INLINE void produce_tokens(const Problem& p) {
  using S = Shared<kTokens>;
  Cursor at;
  for_each_job<kTokens>(p, [&](const Job& job) {
    const int first = job.part.segment.input_tile(job.panel);
    for (int tile = first; tile < first + job.tiles;
         tile += round_tiles(kTokens), at.advance(p.token_stages)) {
      Barrier& full = S::rings().tokens.acquire(at);
      full.arrive_expecting(S::kTokenBytes);
#pragma unroll
      for (int i = 0; i < round_tiles(kTokens); ++i)
        copy_box(S::tokens(at.slot) + i * S::kBoxBytes, p.tokens, job.token, (tile + i) * kTileCols,
                 full);
    }
  });
}

template <int kTokens>
class Consumer {
  using S = Shared<kTokens>;
  using Sums = float[kTokens / 2];
  static constexpr int kRound = round_tiles(kTokens);
  using Fragments = uint4[kRound * kTileSteps];

 public:
  GPU_INLINE Consumer(const Problem& p, int strip) : p_(p), strip_(strip) {}

  GPU_INLINE void run(const Job& job) {
    Sums sums;
    Fragments even, odd;
    for (int tile = 0;; tile += 2 * kRound) {
      dequantise(job, tile, even);
      multiply(job, tile, even, sums);
      if (tile + kRound >= job.tiles) break;
      dequantise(job, tile + kRound, odd);
      multiply(job, tile + kRound, odd, sums);
      if (tile + 2 * kRound >= job.tiles) break;
    }
    wgmma_wait<0>();
    pin(sums);
    S::rings().tokens.release_by_warp(multiplying_);
    if (p_.biased.out.values == nullptr) return finish(job, sums);
    with_nonlinearity(p_.biased.nonlinearity, [&](auto form) GPU_INLINE_LAMBDA {
      finish_biased<decltype(form)::value>(job, sums);
    });
  }

 private:
  // The layout is chosen here and not around the loop: with a loop for each, the assembler would
  // wait for every wgmma.
  GPU_INLINE void dequantise(const Job& job, int index, Fragments& fragments) {
    if ((index & (job.part.slab_tiles - 1)) == 0) S::rings().slabs.await(slabs_);
    with_tile(job.part.segment.layout, [&](auto tag) GPU_INLINE_LAMBDA {
      using Tile = typename decltype(tag)::Type;
      Tile tiles[kRound];
      const int first = kRound < Tile::kSlabTiles ? index & (Tile::kSlabTiles - kRound) : 0;
#pragma unroll
      for (int i = 0; i < kRound; ++i) {
        // Past the last tile, any finite weights will do: the activations there read as zeros.
        const bool present = Tile::kSharesFactors || index + i < job.tiles;
        tiles[i].read(job.part.segment, S::slab(p_, slabs_.slot, strip_),
                      present ? first + i : first, lane_id());
      }
#pragma unroll
      for (int step = 0; step < kRound * kTileSteps; ++step)
        fragments[step] = bits_as<uint4>(
            weight_fragment(tiles[step / kTileSteps], step % kTileSteps, job.part.segment));
    });
    pin(fragments);
  }

  // Returns once the round before is done, which frees its fragments and its activations.
  GPU_INLINE void multiply(const Job& job, int index, const Fragments& fragments, Sums& sums) {
    S::rings().tokens.await(tokens_);
    const Descriptor tokens = Descriptor::of(S::tokens(tokens_.slot));
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < kRound * kTileSteps; ++step)
      wgmma(sums, fragments[step],
            tokens + step / kTileSteps * S::kBoxBytes + step % kTileSteps * kStepCols * 2,
            step > 0 || index > 0);
    wgmma_commit();
    // Only now have the loads of f16 weights surely ended, as nothing else has used them.
    if (((index + kRound) & (job.part.slab_tiles - 1)) == 0 || index + kRound >= job.tiles) {
      S::rings().slabs.release_by_thread(slabs_.slot);
      slabs_.advance(p_.slab_stages);
    }
    wgmma_wait<1>();
    if (index > 0) S::rings().tokens.release_by_warp(multiplying_);
    multiplying_ = tokens_.slot;
    tokens_.advance(p_.token_stages);
  }

  GPU_INLINE Place origin_of(const Job& job) const {
    return {job.token + lane_id() % 4 * 2,
            job.panel * kPanelRows + strip_ * kTileRows + lane_id() / 4 * 2};
  }

  // At its row scale no sum exceeds 2^kL2NormBits, which leaves as much again for the bias.
  template <Nonlinearity kForm>
  GPU_INLINE void finish_biased(const Job& job, const Sums& sums) const {
    constexpr int kBatch = 16;
    const auto& [biases, form, out, gain] = p_.biased;
    const Place origin = origin_of(job);
    if (origin.row >= out.stride) return;
    const float2 bias = biases != nullptr && origin.row < job.part.segment.rows
                            ? load<float2>(biases + origin.row)
                            : float2{0, 0};
    const int tokens = p_.x.rows - origin.token;
    const float* x_scales = settled(p_.x.row_scales + origin.token);
    uint16_t* start = settled(out.row(origin.token) + origin.row);
    const auto token_of = [](int i) { return i / 2 * 8 + i % 2; };
#pragma unroll
    for (int first = 0; first < kTokens / 4; first += kBatch) {
      float scales[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        scales[i] = token_of(first + i) < tokens ? x_scales[token_of(first + i)] : 0;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int token = token_of(first + i), at = (first + i) / 2 * 4 + i % 2;
        const float row_scale = fmaxf(scales[i] * gain, 1);
        const float inverse = bits_as<float>(0x7f000000 - bits_as<uint32_t>(row_scale));
        const uint32_t pair =
            pack_halves(nonlinear<kForm>(fmaf(sums[at], scales[i], bias.x)) * inverse,
                        nonlinear<kForm>(fmaf(sums[at + 2], scales[i], bias.y)) * inverse);
        store_if(token < tokens, reinterpret_cast<uint32_t*>(start + token * unsigned(out.stride)),
                 pair);
      }
    }
    if (origin.row != 0) return;
#pragma unroll 8
    for (int i = 0; i < kTokens / 4; ++i)
      if (token_of(i) < tokens)
        out.row_scales[origin.token + token_of(i)] = fmaxf(x_scales[token_of(i)] * gain, 1);
  }

  GPU_INLINE void finish(const Job& job, const Sums& sums) const {
    constexpr int kBatch = kTokens / 4 < 16 ? kTokens / 4 : 16;
    const Segment& segment = job.part.segment;
    const Place origin = origin_of(job);
    const auto offset = [](int i) { return Place{i / 2 * 8 + i % 2, 0}; };
    const auto pair = [&](int i) {
      return float2{sums[i / 2 * 4 + i % 2], sums[i / 2 * 4 + i % 2 + 2]};
    };
#pragma unroll
    for (int first = 0; first < kTokens / 4; first += kBatch) {
      float2 pairs[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) pairs[i] = pair(first + i);
      emit(p_.x, segment, p_.out, pairs, origin, [&](int i) { return offset(first + i); });
    }
  }

  const Problem& p_;
  const int strip_;
  Cursor slabs_, tokens_;
  int multiplying_ = 0;
};

template <int kTokens>
__global__ void __launch_bounds__(kThreads, 1) wgmma_kernel(const __grid_constant__ Problem p) {
  Shared<kTokens>::rings().tokens.init(kStrips);
  Shared<kTokens>::rings().slabs.init(kStrips * kWarp);
  __syncthreads();
  start_next_kernel();

  const int warp = uniform_warp_id();
  if (warp >= kStrips) {
    shrink_registers<40>();
    if (warp == kStrips) produce_slabs<kTokens>(p);
    await_inputs();
    if (warp == kStrips + 1 && lane_id() == 0) produce_tokens<kTokens>(p);
  } else {
    grow_registers<232>();
    await_inputs();
    Consumer<kTokens> consumer(p, warp);
    for_each_job<kTokens>(p, [&](const Job& job) GPU_INLINE_LAMBDA { consumer.run(job); });
  }
}

// The tokens in a job: the cheapest by a rough count of cycles.
int choose_width(const Stream& stream, int tokens, int panels, int col_tiles) {
  constexpr int kDequantiseCycles = 400;  // Below this, jobs of fewer tokens are no faster.
  constexpr int kJobCycles = 1000, kCyclesPerToken = 16;
  return std::ranges::min({64, 128, 256}, {}, [&](int width) {
    const int64_t waves = ceil_div(ceil_div(tokens, width) * panels, stream.multiprocessors);
    return waves * (col_tiles * std::max(4 * width + 40, kDequantiseCycles) + kJobCycles +
                    kCyclesPerToken * width);
  });
}

// Divides shared memory so that both rings reach about equally far ahead. Returns its size.
int size_rings(Problem& p, int width) {
  constexpr int kAvailable = kHopperSharedBytes - sizeof(Rings);
  const int token_bytes = round_tiles(width) * width * kPanelRowBytes;
  const int slab_bytes = kStrips * p.slab_capacity;
  const int slab_rounds = p.parts[0].slab_tiles / round_tiles(width);
  p.slab_stages = std::clamp(kAvailable / (slab_bytes + slab_rounds * token_bytes), 2, kMaxStages);
  p.token_stages = std::min((kAvailable - p.slab_stages * slab_bytes) / token_bytes, kMaxStages);
  return sizeof(Rings) + p.token_stages * token_bytes + p.slab_stages * slab_bytes;
}

}  // namespace

void gemm_wgmma(Stream& stream, const Gemm& gemm) {
  stream.note("gemm/wgmma");
  normalise_source(stream, gemm);
  const HalfRows& x = gemm.x;
  Problem p{.x = x, .out = gemm.out};
  if (gemm.biased != nullptr) p.biased = std::exchange(*gemm.biased, {});
  int panels = 0;
  for (const Segment& segment : gemm.segments) panels += segment.panels();
  const int col_tiles = gemm.segments.front().col_tiles;
  const int width = choose_width(stream, x.rows, panels, col_tiles);
  for (size_t i = 0; i < kLaunchSegments; ++i) {
    Part& part = p.parts[i];
    part.first_panel = p.panels;
    if (i >= gemm.segments.size()) continue;
    part.segment = gemm.segments[i];
    with_tile(part.segment.layout, [&](auto tag) {
      using Tile = typename decltype(tag)::Type;
      part.slab_tiles = std::max(Tile::kSlabTiles, round_tiles(width));
      part.slab_bytes = Tile::strip_bytes(part.segment, part.slab_tiles);
    });
    p.panels += part.segment.panels();
    p.slab_capacity = std::max(p.slab_capacity, part.slab_bytes);
  }

  p.tokens = map_halves(x.values, x.rows, x.stride, width);
  p.token_blocks = ceil_div(x.rows, width);
  const int shared_bytes = size_rings(p, width);

  const auto kernel = width == 64    ? wgmma_kernel<64>
                      : width == 128 ? wgmma_kernel<128>
                                     : wgmma_kernel<256>;
  const int jobs = p.token_blocks * p.panels;
  stream.launch(kernel, {dim3(std::min(jobs, stream.multiprocessors)), kThreads, shared_bytes}, p);
}

}  // namespace tessera::gpu
