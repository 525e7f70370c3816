// What Hopper's prefill GEMMs share: their jobs, their rings and their epilogues.
//
// One persistent block on each multiprocessor takes jobs of 128 rows x Shape::kTokens tokens. Two
// producer warps keep a ring full each: of packed slabs, and of activations by TMA. A stage holds a
// *round* of Shape::kRound tiles, and a box of activations spans Shape::kBoxTiles of them. Two
// warpgroups run a Shape::Consumer, with a strip for each warp.
#pragma once

#include <algorithm>
#include <utility>

#include "kernels/arch/hopper/tma.cuh"
#include "kernels/arch/hopper/wgmma.cuh"
#include "kernels/encoder/gpu/nonlinearity.cuh"
#include "kernels/gemm/gpu/epilogue.cuh"
#include "kernels/quant/gpu/tiles.cuh"

namespace tessera::gpu::pipeline {

inline constexpr int kStrips = kPanelRows / kTileRows;
inline constexpr int kThreads = 3 * kWarpgroup;
inline constexpr int kMaxStages = 8;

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
template <class Shape>
struct Shared {
  static constexpr int kBoxBytes = Shape::kTokens * kPanelRowBytes;
  static constexpr int kBoxes = Shape::kRound / Shape::kBoxTiles;
  static constexpr int kTokenBytes = kBoxes * kBoxBytes;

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
template <class Shape, class Visit>
GPU_INLINE void for_each_job(const Problem& p, Visit visit) {
  for (int index = blockIdx.x; index < p.token_blocks * p.panels; index += gridDim.x) {
    const int panel = index / p.token_blocks;
    const Part& part =
        p.parts[(panel >= p.parts[1].first_panel) + (panel >= p.parts[2].first_panel)];
    visit(Job{.part = part,
              .token = index % p.token_blocks * Shape::kTokens,
              .panel = panel - part.first_panel,
              .tiles = part.segment.col_tiles});
  }
}

// Prefetches the output: the job is nearly over, and will add to rows that left L2 long ago.
template <class Shape>
GPU_INLINE void prefetch_output(const Problem& p, const Job& job) {
  const int row = min(job.panel * kPanelRows + lane_id() % 4 * 32, job.part.segment.rows - 1);
  for (int token = job.token + lane_id() / 4; token < min(job.token + Shape::kTokens, p.x.rows);
       token += 8)
    prefetch(p.out.data + static_cast<size_t>(token) * p.out.stride + job.part.segment.first_row +
             row);
}

template <class Shape>
GPU_INLINE void produce_slabs(const Problem& p) {
  using S = Shared<Shape>;
  Cursor at;
  for_each_job<Shape>(p, [&](const Job& job) {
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
    if (p.out.mode == Output::Mode::kAdd) prefetch_output<Shape>(p, job);
  });
}

template <class Shape>
GPU_INLINE void produce_tokens(const Problem& p) {
  using S = Shared<Shape>;
  Cursor at;
  for_each_job<Shape>(p, [&](const Job& job) {
    const int first = job.part.segment.input_tile(job.panel);
    for (int tile = first; tile < first + job.tiles;
         tile += Shape::kRound, at.advance(p.token_stages)) {
      Barrier& full = S::rings().tokens.acquire(at);
      full.arrive_expecting(S::kTokenBytes);
#pragma unroll
      for (int i = 0; i < S::kBoxes; ++i)
        copy_box(S::tokens(at.slot) + i * S::kBoxBytes, p.tokens, job.token,
                 (tile / Shape::kBoxTiles + i) * kPanelCols, full);
    }
  });
}

GPU_INLINE Place origin_of(const Job& job) {
  return {job.token + lane_id() % 4 * 2,
          job.panel * kPanelRows + warp_id() * kTileRows + lane_id() / 4 * 2};
}

// At its row scale no sum exceeds 2^kL2NormBits, which leaves as much again for the bias.
template <Nonlinearity kForm, int kSums>
GPU_INLINE void store_biased(const Problem& p, const Job& job, const float (&sums)[kSums]) {
  constexpr int kBatch = 16;
  const auto& [biases, form, out, gain] = p.biased;
  const Place origin = origin_of(job);
  if (origin.row >= out.stride) return;
  const float2 bias = biases != nullptr && origin.row < job.part.segment.rows
                          ? load<float2>(biases + origin.row)
                          : float2{0, 0};
  const int tokens = p.x.rows - origin.token;
  const float* x_scales = settled(p.x.row_scales + origin.token);
  uint16_t* start = settled(out.row(origin.token) + origin.row);
  const auto token_of = [](int i) { return i / 2 * 8 + i % 2; };
#pragma unroll
  for (int first = 0; first < kSums / 2; first += kBatch) {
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
  for (int i = 0; i < kSums / 2; ++i)
    if (token_of(i) < tokens)
      out.row_scales[origin.token + token_of(i)] = fmaxf(x_scales[token_of(i)] * gain, 1);
}

template <int kSums>
GPU_INLINE void store_sums(const Problem& p, const Job& job, const float (&sums)[kSums]) {
  constexpr int kBatch = 16;
  const Segment& segment = job.part.segment;
  const Place origin = origin_of(job);
  const auto offset = [](int i) { return Place{i / 2 * 8 + i % 2, 0}; };
  const auto pair = [&](int i) {
    return float2{sums[i / 2 * 4 + i % 2], sums[i / 2 * 4 + i % 2 + 2]};
  };
#pragma unroll
  for (int first = 0; first < kSums / 2; first += kBatch) {
    float2 pairs[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) pairs[i] = pair(first + i);
    emit(p.x, segment, p.out, pairs, origin, [&](int i) { return offset(first + i); });
  }
}

template <int kSums>
GPU_INLINE void finish(const Problem& p, const Job& job, const float (&sums)[kSums]) {
  if (p.biased.out.values == nullptr) return store_sums(p, job, sums);
  with_nonlinearity(p.biased.nonlinearity, [&](auto form) GPU_INLINE_LAMBDA {
    store_biased<decltype(form)::value>(p, job, sums);
  });
}

template <class Shape>
__global__ void __launch_bounds__(kThreads, 1) wgmma_kernel(const __grid_constant__ Problem p) {
  Shared<Shape>::rings().tokens.init(kStrips);
  Shared<Shape>::rings().slabs.init(kStrips * kWarp);
  __syncthreads();
  start_next_kernel();

  const int warp = uniform_warp_id();
  if (warp >= kStrips) {
    shrink_registers<40>();
    if (warp == kStrips) produce_slabs<Shape>(p);
    await_inputs();
    if (warp == kStrips + 1 && lane_id() == 0) produce_tokens<Shape>(p);
  } else {
    grow_registers<232>();
    await_inputs();
    typename Shape::Consumer consumer(p, warp);
    for_each_job<Shape>(p, [&](const Job& job) GPU_INLINE_LAMBDA { consumer.run(job); });
  }
}

// The tokens in a job: the cheapest by a rough count of cycles. A job has so many boxes.
inline int choose_width(const Stream& stream, const Gemm& gemm, int boxes) {
  constexpr int kMinBoxCycles = 400;  // Below this, jobs of fewer tokens are no faster.
  constexpr int kJobCycles = 1000, kCyclesPerToken = 16;
  const int panels = gemm.strips() / kStrips;
  return std::ranges::min({64, 128, 256}, {}, [&](int width) {
    const int64_t waves = ceil_div(ceil_div(gemm.x.rows, width) * panels, stream.multiprocessors);
    return waves *
           (boxes * std::max(4 * width + 40, kMinBoxCycles) + kJobCycles + kCyclesPerToken * width);
  });
}

// Divides shared memory so that both rings reach about equally far ahead. Returns its size.
template <class Shape>
int size_rings(Problem& p) {
  constexpr int kAvailable = kHopperSharedBytes - sizeof(Rings);
  constexpr int kTokenBytes = Shared<Shape>::kTokenBytes;
  const int slab_bytes = kStrips * p.slab_capacity;
  const int slab_rounds = p.parts[0].slab_tiles / Shape::kRound;
  p.slab_stages = std::clamp(kAvailable / (slab_bytes + slab_rounds * kTokenBytes), 2, kMaxStages);
  p.token_stages = std::min((kAvailable - p.slab_stages * slab_bytes) / kTokenBytes, kMaxStages);
  return sizeof(Rings) + p.token_stages * kTokenBytes + p.slab_stages * slab_bytes;
}

// `x` is the input as the consumer multiplies it. In FP8, two values count as a half.
template <class Shape>
void launch(Stream& stream, const Gemm& gemm, const HalfRows& x) {
  Problem p{.tokens = map_halves(x.values, x.rows, x.stride, Shape::kTokens),
            .x = x,
            .out = gemm.out,
            .token_blocks = ceil_div(x.rows, Shape::kTokens)};
  if (gemm.biased != nullptr) p.biased = std::exchange(*gemm.biased, {});
  for (size_t i = 0; i < kLaunchSegments; ++i) {
    Part& part = p.parts[i];
    part.first_panel = p.panels;
    if (i >= gemm.segments.size()) continue;
    part.segment = gemm.segments[i];
    with_tile(part.segment.layout, [&](auto tag) {
      using Tile = typename decltype(tag)::Type;
      part.slab_tiles = std::max(Tile::kSlabTiles, Shape::kRound);
      part.slab_bytes = Tile::strip_bytes(part.segment, part.slab_tiles);
    });
    p.panels += part.segment.panels();
    p.slab_capacity = std::max(p.slab_capacity, part.slab_bytes);
  }
  const int shared_bytes = size_rings<Shape>(p);
  const int blocks = std::min(p.token_blocks * p.panels, stream.multiprocessors);
  stream.launch(wgmma_kernel<Shape>, {dim3(blocks), kThreads, shared_bytes}, p);
}

template <template <int> class Shape>
void multiply(Stream& stream, const Gemm& gemm, const HalfRows& x) {
  const int width =
      choose_width(stream, gemm, gemm.segments.front().col_tiles / Shape<64>::kBoxTiles);
  (width == 64    ? launch<Shape<64>>
   : width == 128 ? launch<Shape<128>>
                  : launch<Shape<256>>)(stream, gemm, x);
}

}  // namespace tessera::gpu::pipeline
