// Into and out of the tile layout: repacking a file's rows or the CPU's, and reading rows back.
#include <algorithm>
#include <cstdlib>
#include <type_traits>

#include "kernels/quant/gpu/repack_packed.h"
#include "kernels/quant/gpu/tiles.cuh"
#include "kernels/quant/packed_layout.h"

namespace tessera::gpu {
namespace {

constexpr int kWarps = 4;

struct Repacking {
  int first_strip;
  int zero;          // Levels::zero
  float max_level;   // In magnitude.
  int min_multiple;  // Of the file's d, in the factor that a tile stores.
  WeightBounds* bounds;
};

float max_level(const Levels& levels) {
  int largest = 0;
  for (int code = 0; code < 1 << levels.bits; ++code)
    largest = std::max(largest, std::abs(level(levels, code)));
  return static_cast<float>(largest);
}

GPU_INLINE float bound_of(float weight) { return isfinite(weight) ? fabsf(weight) : 0; }

// Bounds a group's weights whatever its codes are, since an infinite scale would turn even a level
// of zero into NaN.
GPU_INLINE float bound_of(const Group& group, float max_level) {
  return bound_of(group.d) * max(abs(group.scale[0]), abs(group.scale[1])) * max_level +
         bound_of(group.dmin) * max(group.min[0], group.min[1]);
}

// All lanes of the warp must take part. Floats that are not negative sort as their bits do.
GPU_INLINE void raise_bound(float* bound, float value) {
  const uint32_t bits = bits_as<uint32_t>(warp_reduce(value, Max{}));
  auto* const target = reinterpret_cast<uint32_t*>(bound);
  if (lane_id() == 0 && bits > *static_cast<volatile uint32_t*>(target)) atomicMax(target, bits);
}

GPU_INLINE float float_at(TensorType type, const uint8_t* row, int col) {
  if (type == TensorType::F32) return reinterpret_cast<const float*>(row)[col];
  const uint16_t bits = reinterpret_cast<const uint16_t*>(row)[col];
  return type == TensorType::F16 ? from_half(bits) : bits_as<float>(uint32_t{bits} << 16);
}

GPU_INLINE const uint8_t* row_of(const FileRows& from, int row) {
  if (from.odd_rows == nullptr) return from.rows + row * from.row_bytes;
  return (row % 2 == 0 ? from.rows : from.odd_rows) + row / 2 * from.row_bytes;
}

// A lane's share of a tile whose groups are [row, 2].
template <class Tile>
GPU_INLINE Tile quantised_tile(const Group* groups, TensorType type, int zero) {
  Tile tile{};
#pragma unroll
  for (int side = 0; side < 2; ++side) {
#pragma unroll
    for (int step = 0; step < kTileSteps; ++step)
      tile.set(step, side, lane_id(), groups[(lane_id() / 4 * 2 + side) * 2 + step / 2], type,
               zero);
  }
  return tile;
}

// Every repacking kernel has a warp for each tile.
struct TilePlace {
  int strip = blockIdx.x;
  int index = blockIdx.y * kWarps + warp_id();

  // Each lane first reads one of a quantised tile's groups.
  GPU_INLINE int group_row() const { return strip * kTileRows + lane_id() / 2; }
  GPU_INLINE int group() const { return 2 * index + lane_id() % 2; }
};

// A lane's share of a tile of value(row, col), with zeros past `rows` and `cols`.
template <class Value>
GPU_INLINE HalfTile half_tile(TilePlace place, int rows, int cols, Value value) {
  HalfTile tile{};
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int row = place.strip * kTileRows + lane_id() / 4 * 2 + side;
    if (row >= rows) break;
#pragma unroll
    for (int pair = 0; pair < 2 * kTileSteps; ++pair) {
      const int col = place.index * kTileCols + 8 * pair + quad_column(lane_id(), 0);
      if (col >= cols) break;
      tile.steps[pair / 2].at[pair % 2 * 2 + side] =
          pack_halves(value(row, col), value(row, col + 1));
    }
  }
  return tile;
}

__global__ void repack_groups_kernel(FileRows from, Segment to, Repacking job) {
  __shared__ Group groups[kWarps][kWarp];
  await_inputs();
  const TilePlace place;
  const int index = place.index, row = place.group_row();
  groups[warp_id()][lane_id()] = row < from.count && place.group() * kGroupSize < from.cols
                                     ? unpack_group(from.type, row_of(from, row), place.group())
                                     : Group{};
  __syncthreads();
  if (index >= to.col_tiles) return;
  const float bound = bound_of(groups[warp_id()][lane_id()], job.max_level);
  raise_bound(&job.bounds->even, row % 2 == 0 ? bound : 0);
  raise_bound(&job.bounds->odd, row % 2 == 0 ? 0 : bound);
  const Group& own = groups[warp_id()][lane_id()];
  const int multiple = max(max(abs(own.scale[0]), abs(own.scale[1])), job.min_multiple);
  with_tile(to.layout, [&](auto tag) {
    using Tile = typename decltype(tag)::Type;
    if (Tile::kBoosts) raise_bound(&job.bounds->scale, bound_of(own.d) * multiple);
    if constexpr (Tile::kQuantised)
      quantised_tile<Tile>(groups[warp_id()], from.type, job.zero)
          .write(to, to.strip(job.first_strip + blockIdx.x), index, lane_id());
  });
}

__global__ void repack_floats_kernel(FileRows from, Segment to, Repacking job) {
  await_inputs();
  const TilePlace place;
  if (place.index >= to.col_tiles) return;
  float even = 0, odd = 0;
  const HalfTile tile = half_tile(place, from.count, from.cols, [&](int row, int col) {
    const float value = float_at(from.type, row_of(from, row), col);
    even = fmaxf(even, row % 2 == 0 ? bound_of(value) : 0);
    odd = fmaxf(odd, row % 2 == 0 ? 0 : bound_of(value));
    return value;
  });
  raise_bound(&job.bounds->even, even);
  raise_bound(&job.bounds->odd, odd);
  tile.write(to, to.strip(job.first_strip + place.strip), place.index, lane_id());
}

__global__ void repack_fp8_kernel(FileRows from, Segment to, Repacking job) {
  await_inputs();
  const TilePlace place;
  if (place.index >= to.col_tiles) return;
  Fp8Tile tile{};
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int row = place.strip * kTileRows + lane_id() / 4 * 2 + side;
    if (row >= from.count) break;
    const uint8_t* block = row_of(from, row) + place.index / 2 * kFp8Type.block_bytes;
    (side == 0 ? tile.scales.x : tile.scales.y) = formats::fp8_scale(block);
    const uint8_t* codes = formats::fp8_codes(block) + place.index % 2 * kTileCols;
#pragma unroll
    for (int i = 0; i < 4 * kTileSteps; ++i)
      tile.codes.set(
          i / 4 * 2 + side,
          uint32_t{codes[i / 4 * kStepCols + quad_column(lane_id(), i % 4)]} << (i % 4 * 8));
  }
  raise_bound(&job.bounds->even, bound_of(tile.scales.x) * formats::kLargestE4m3);
  raise_bound(&job.bounds->odd, bound_of(tile.scales.y) * formats::kLargestE4m3);
  tile.write(to, to.strip(job.first_strip + place.strip), place.index, lane_id());
}

struct PackedJob {
  PackedPart part;
  int panel_rows;
  int zero;  // Levels::zero
  Blocks from;
  BlockCount count;
  Blocks to;  // From the part's first strip on.

  GPU_INLINE cpu::Place place_of(int block, unsigned row) const {
    const bool alternates = part.odd_offset != 0;
    const size_t offset = alternates && row % 2 == 1 ? part.odd_offset : part.offset;
    return cpu::place_of(from.at(block) + offset, part.row_bytes, panel_rows,
                         alternates ? row / 2 : row);
  }
};

template <size_t kIndex = 0>
GPU_INLINE void read_packed_group(TensorType type, cpu::Place place, int index, Group& to) {
  if constexpr (kIndex < std::extent_v<decltype(kTensorTypes)>) {
    constexpr TensorType kType = kTensorTypes[kIndex].type;
    if constexpr (is_quantised(kType)) {
      if (type == kType) {
        to = cpu::read_group<kType>(place, index);
        return;
      }
    }
    read_packed_group<kIndex + 1>(type, place, index, to);
  }
}

// In both kernels for packed rows, the grid's layers take the blocks in turn.
__global__ void __launch_bounds__(kWarps* kWarp)
    repack_packed_groups_kernel(PackedJob job, Segment to) {
  __shared__ Group groups[kWarps][kWarp];
  begin_kernel();
  const TilePlace place;
  const PackedPart& part = job.part;
  Group& own = groups[warp_id()][lane_id()];
  const bool exists = place.group_row() < part.rows && place.group() * kGroupSize < part.cols;
  if (!exists) own = {};
  for (int block = blockIdx.z, end = job.count.get(); block < end; block += gridDim.z) {
    if (exists)
      read_packed_group(part.type, job.place_of(block, place.group_row()), place.group(), own);
    __syncthreads();
    uint8_t* strip = job.to.at(block) + static_cast<size_t>(place.strip) * to.strip_bytes;
    with_tile(to.layout, [&](auto tag) {
      using Tile = typename decltype(tag)::Type;
      if constexpr (Tile::kQuantised)
        if (place.index < to.col_tiles)
          quantised_tile<Tile>(groups[warp_id()], part.type, job.zero)
              .write(to, strip, place.index, lane_id());
    });
    __syncthreads();
  }
}

__global__ void repack_packed_floats_kernel(PackedJob job, Segment to) {
  begin_kernel();
  const TilePlace place;
  if (place.index >= to.col_tiles) return;
  for (int block = blockIdx.z, end = job.count.get(); block < end; block += gridDim.z)
    half_tile(place, job.part.rows, job.part.cols,
              [&](int row, int col) {
                return cpu::read_float(job.part.type, job.place_of(block, row), col);
              })
        .write(to, job.to.at(block) + static_cast<size_t>(place.strip) * to.strip_bytes,
               place.index, lane_id());
}

// Calls visit(column, two weights) for one row, spread over the block's threads.
template <class Visit>
GPU_INLINE void read_row(const Segment& segment, int row, Visit visit) {
  const int lane = row % kTileRows / 2 * 4 + threadIdx.x % 4;
  with_tile(segment.layout, [&](auto tag) {
    for (int first = 0; first < segment.col_tiles; first += blockDim.x / 4) {
      const int index = first + threadIdx.x / 4;
      typename decltype(tag)::Type tile;
      tile.read(segment, segment.strip(row / kTileRows), min(index, segment.col_tiles - 1), lane);
      if (index >= segment.col_tiles) break;
#pragma unroll
      for (int pair = 0; pair < 2 * kTileSteps; ++pair) {
        const uint32_t even = tile.halves(pair / 2, 0, pair % 2, segment);
        const uint32_t odd = tile.halves(pair / 2, 1, pair % 2, segment);
        visit(index * kTileCols + 8 * pair + quad_column(lane, 0),
              unpack_halves(row % 2 == 0 ? even : odd));
      }
    }
  });
}

__global__ void row_l2_norms_kernel(Segment segment, float* l2_norms) {
  await_inputs();
  float squares = 0;
  read_row(segment, blockIdx.x, [&](int /*col*/, float2 w) { squares += w.x * w.x + w.y * w.y; });
  squares = block_reduce(squares, Sum{});
  if (threadIdx.x == 0) l2_norms[blockIdx.x] = sqrtf(squares);
}

// `table` is one segment of a matrix with `rows` rows, of which the first is `first_token`'s.
__global__ void embed_kernel(Segment table, int rows, Token first_token, const Token* tokens,
                             const Token* chosen, float scale, Tensor out) {
  begin_kernel();
  const Token given = tokens[blockIdx.x];
  const int index = (given < 0 ? chosen[~given] : given) - first_token;
  float* target = out.data + static_cast<size_t>(blockIdx.x) * out.cols;
  if (index < 0 || index >= rows)
    for (int col = threadIdx.x; col < out.cols; col += blockDim.x) target[col] = 0;
  const int row = index - table.first_row;
  if (row < 0 || row >= table.rows) return;
  read_row(table, row, [&](int col, float2 weights) {
    if (col < out.cols) store(target + col, float2{scale * weights.x, scale * weights.y});
  });
}

}  // namespace

Layout layout_for(TensorType type) {
  switch (type) {
    case TensorType::Q8_0: return Layout::kQ8;
    case TensorType::Q2_0: return Layout::kQ2;
    case TensorType::Q4_0: return Layout::kQ4;
    case TensorType::Q4_1: return Layout::kQ4Min;
    case TensorType::Q5_0:
    case TensorType::Q5_1:
    case TensorType::Q5_K: return Layout::kQ5Min;
    case TensorType::Q2_K: return Layout::kQ2K;
    case TensorType::Q3_K: return Layout::kQ3K;
    case TensorType::Q4_K: return Layout::kQ4K;
    case TensorType::Q6_K: return Layout::kQ6K;
    case TensorType::IQ2_XXS: return Layout::kIq2;
    case TensorType::IQ1_S:
    case TensorType::IQ1_M:
    case TensorType::IQ2_XS:
    case TensorType::IQ2_S: return Layout::kIqOctets;
    case TensorType::IQ3_XXS:
    case TensorType::IQ3_S: return Layout::kIq3;
    case TensorType::ROCmFP2: return Layout::kFp2;
    case TensorType::ROCmFP3: return Layout::kFp3;
    case TensorType::ROCmFP4: return Layout::kFp4;
    case TensorType::FP4_FAST:
    case TensorType::MXFP4: return Layout::kMxfp4;
    case TensorType::IQ4_NL:
    case TensorType::IQ4_XS: return Layout::kIq4;
    case TensorType::FP8: return Layout::kFp8;
    case TensorType::I32:
    case TensorType::F32:
    case TensorType::F16:
    case TensorType::BF16: break;
  }
  return Layout::kF16;
}

void measure(Segment& segment) {
  with_tile(segment.layout, [&](auto tag) {
    using Tile = typename decltype(tag)::Type;
    segment.tile_bytes = Tile::bytes(segment.type);
    segment.strip_bytes = Tile::strip_bytes(segment, segment.col_tiles);
  });
}

void repack(Stream& stream, const FileRows& from, const Segment& to, int first_strip,
            WeightBounds* bounds) {
  const Levels levels = levels_of(from.type);
  const bool has_codebook =
      with_tile(to.layout, [](auto tag) { return decltype(tag)::Type::kHasCodebook; });
  const Grid grid{dim3(ceil_div(from.count, kTileRows), ceil_div(to.col_tiles, kWarps)),
                  kWarps * kWarp};
  stream.launch(
      from.type == TensorType::FP8 ? repack_fp8_kernel
      : is_quantised(from.type)    ? repack_groups_kernel
                                   : repack_floats_kernel,
      grid, from, to,
      Repacking{first_strip, levels.zero, max_level(levels), has_codebook ? 8 : 1, bounds});
}

void repack(Stream& stream, const PackedPart& part, Blocks from, BlockCount count,
            const Segment& to, const int32_t* targets) {
  constexpr int kMaxLayers = 8;  // Of the grid. With an unknown count, most would find no work.
  const bool quantised = is_quantised(part.type);
  const int layers = count.actual != nullptr ? 1 : std::min(count.most, kMaxLayers);
  stream.note("offload/repack");
  stream.launch(quantised ? repack_packed_groups_kernel : repack_packed_floats_kernel,
                {dim3(part.strips, ceil_div(to.col_tiles, kWarps), layers), kWarps * kWarp},
                PackedJob{part,
                          cpu::panel_rows(quantised, part.lanes),
                          levels_of(part.type).zero,
                          from,
                          count,
                          {to.strip(part.first_strip), to.bytes(), targets}},
                to);
}

void row_l2_norms(Stream& stream, const Segment& segment, float* l2_norms) {
  stream.launch(row_l2_norms_kernel, {dim3(segment.rows), 256}, segment, l2_norms);
}

void embed(Stream& stream, const Segment& table, const EmbedOp& op) {
  stream.launch(embed_kernel, {dim3(op.out.rows), 256}, table, op.table.rows(), op.first_token,
                op.tokens, op.chosen, op.scale, op.out);
}

}  // namespace tessera::gpu
