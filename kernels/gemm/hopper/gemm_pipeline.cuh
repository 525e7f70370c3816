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

// A consumer's sums on their way out. A lane has pairs of rows: pair i is for its i-th token. No
// MMA runs meanwhile, so nothing here may wait for memory more than once.
template <int kSums>
class Epilogue {
 public:
  // Starts to load the tokens' scales, of which each lane holds a few.
  GPU_INLINE Epilogue(const Problem& p, const Job& job)
      : p_(p),
        segment_(job.part.segment),
        origin_{job.token + lane_id() % 4 * 2,
                job.panel * kPanelRows + warp_id() * kTileRows + lane_id() / 4 * 2} {
#pragma unroll
    for (int i = 0; i < kHeld; ++i)
      held_[i] = p.x.row_scales[min(job.token + i * kWarp + lane_id(), p.x.rows - 1)];
  }

  GPU_INLINE void run(const float (&sums)[kSums]) const {
    const Output& out = p_.out;
    if (p_.biased.out.values != nullptr)
      with_nonlinearity(p_.biased.nonlinearity, [&](auto form) GPU_INLINE_LAMBDA {
        store_biased<decltype(form)::value>(sums);
      });
    else if (out.mode == Output::Mode::kAdd &&
             (out.stride | segment_.first_row | segment_.rows) % 2 == 0)
      add(sums);
    else
      store(sums);
    __syncwarp();
  }

 private:
  static constexpr int kPairs = kSums / 2, kHeld = 2 * kSums / kWarp;

  static constexpr int token_of(int pair) { return pair / 2 * 8 + pair % 2; }  // From the origin.
  GPU_INLINE bool has(int pair) const { return token_of(pair) < p_.x.rows - origin_.token; }
  GPU_INLINE float scale(int pair) const {
    return __shfl_sync(~0U, held_[token_of(pair) / kWarp],
                       token_of(pair) % kWarp + lane_id() % 4 * 2);
  }
  GPU_INLINE static float2 pair_of(const float (&sums)[kSums], int pair) {
    return {sums[pair / 2 * 4 + pair % 2], sums[pair / 2 * 4 + pair % 2 + 2]};
  }

  GPU_INLINE void store(const float (&sums)[kSums]) const {
    constexpr int kBatch = 16;
#pragma unroll
    for (int first = 0; first < kPairs; first += kBatch) {
      float2 pairs[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) pairs[i] = pair_of(sums, first + i);
      emit(p_.x, segment_, p_.out, pairs, origin_,
           [&](int i) { return Place{token_of(first + i), 0}; });
    }
  }

  // L2 adds, so nothing is read back. Each result gets one term, so no order can vary.
  GPU_INLINE void add(const float (&sums)[kSums]) const {
    const Output& out = p_.out;
    float* start = settled(out.data + static_cast<size_t>(origin_.token) * out.stride +
                           segment_.first_row + origin_.row);
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float2 pair = pair_of(sums, i);
      const float factor = scale(i);
      asm volatile(
          "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p red.relaxed.gpu.global.add.v2.f32 [%1], {%2, "
          "%3}; }" ::"r"(int{has(i) && origin_.row < segment_.rows}),
          "l"(start + token_of(i) * unsigned(out.stride)), "f"(pair.x * factor),
          "f"(pair.y * factor)
          : "memory");
    }
  }

  // At its row scale no sum exceeds 2^kL2NormBits, which leaves as much again for the bias.
  template <Nonlinearity kForm>
  GPU_INLINE void store_biased(const float (&sums)[kSums]) const {
    const HalfRows& out = p_.biased.out;
    const auto row_scale = [&](float x_scale) { return fmaxf(x_scale * p_.biased.gain, 1); };
    const float2 bias = p_.biased.bias != nullptr && origin_.row < segment_.rows
                            ? load<float2>(p_.biased.bias + origin_.row)
                            : float2{0, 0};
    uint16_t* start = settled(out.row(origin_.token) + origin_.row);
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float2 pair = pair_of(sums, i);
      const float factor = scale(i);
      const float inverse = bits_as<float>(0x7f000000 - bits_as<uint32_t>(row_scale(factor)));
      store_if(has(i) && origin_.row < out.stride,
               reinterpret_cast<uint32_t*>(start + token_of(i) * unsigned(out.stride)),
               pack_halves(nonlinear<kForm>(fmaf(pair.x, factor, bias.x)) * inverse,
                           nonlinear<kForm>(fmaf(pair.y, factor, bias.y)) * inverse));
    }
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int token = origin_.token - lane_id() % 4 * 2 + i * kWarp + lane_id();
      store_if(origin_.row < kTileRows && token < p_.x.rows,
               reinterpret_cast<uint32_t*>(out.row_scales + token),
               bits_as<uint32_t>(row_scale(held_[i])));
    }
  }

  const Problem& p_;
  const Segment& segment_;
  const Place origin_;
  float held_[kHeld];
};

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
