// Into and out of the tile layout: repacking a file's rows, and reading rows back.
#include "kernels/gpu/tiles.cuh"

namespace tessera::gpu {
namespace {

constexpr int kWarps = 4;

__device__ __noinline__ Group group_at(TensorType type, const uint8_t* row, int index) {
  return unpack_group(type, row, index);
}

GPU_INLINE float float_at(TensorType type, const uint8_t* row, int col) {
  if (type == TensorType::F32) return reinterpret_cast<const float*>(row)[col];
  const uint16_t bits = reinterpret_cast<const uint16_t*>(row)[col];
  return type == TensorType::F16 ? from_half(bits) : bits_as<float>(uint32_t{bits} << 16);
}

template <class Tile>
GPU_INLINE void take_row(Tile& tile, int side, const FileRows& from, const uint8_t* row,
                         int first_col, int zero) {
  if constexpr (Tile::kQuantised) {
#pragma unroll
    for (int step = 0; step < kTileSteps; step += 2) {
      const int col = first_col + step * kStepCols;
      if (col >= from.cols) break;
      const Group group = group_at(from.type, row, col / kGroupSize);
      tile.set(step, side, lane_id(), group, zero);
      tile.set(step + 1, side, lane_id(), group, zero);
    }
  } else {
#pragma unroll
    for (int pair = 0; pair < 2 * kTileSteps; ++pair) {
      const int col = first_col + 8 * pair + quad_column(lane_id(), 0);
      if (col >= from.cols) break;
      tile.steps[pair / 2].at[pair % 2 * 2 + side] =
          pack_halves(float_at(from.type, row, col), float_at(from.type, row, col + 1));
    }
  }
}

// One warp for each tile.
template <class Tile>
__global__ void repack_kernel(FileRows from, Segment to, int first_strip, int zero) {
  await_inputs();
  const int index = blockIdx.y * kWarps + warp_id();
  if (index >= to.col_tiles) return;
  Tile tile{};
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int row = blockIdx.x * kTileRows + lane_id() / 4 * 2 + side;
    if (row >= from.count) break;
    const uint8_t* start = from.odd_rows == nullptr
                               ? from.rows + row * from.row_bytes
                               : (side == 0 ? from.rows : from.odd_rows) + row / 2 * from.row_bytes;
    take_row(tile, side, from, start, index * kTileCols, zero);
  }
  tile.write(to.strip(first_strip + blockIdx.x), index, lane_id());
}

// Calls visit(column, two weights) for one row, spread over the block's threads.
template <class Visit>
GPU_INLINE void read_row(const Segment& segment, int row, Visit visit) {
  const int lane = row % kTileRows / 2 * 4 + threadIdx.x % 4;
  with_tile(segment.layout, [&](auto tag) {
    for (int index = threadIdx.x / 4; index < segment.col_tiles; index += blockDim.x / 4) {
      typename decltype(tag)::Type tile;
      tile.read(segment.strip(row / kTileRows), index, lane);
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

__global__ void row_lengths_kernel(Segment segment, float* lengths) {
  await_inputs();
  float squares = 0;
  read_row(segment, blockIdx.x, [&](int /*col*/, float2 w) { squares += w.x * w.x + w.y * w.y; });
  squares = block_reduce(squares, Sum{});
  if (threadIdx.x == 0) lengths[blockIdx.x] = sqrtf(squares);
}

__global__ void embed_kernel(Segment table, const Token* tokens, const Token* chosen, float scale,
                             Tensor out) {
  begin_kernel();
  const Token given = tokens[blockIdx.x];
  const int row = (given < 0 ? chosen[~given] : given) - table.first_row;
  if (row < 0 || row >= table.rows) return;
  float* target = out.data + static_cast<size_t>(blockIdx.x) * out.cols;
  read_row(table, row, [&](int col, float2 weights) {
    if (col < out.cols) store(target + col, float2{scale * weights.x, scale * weights.y});
  });
}

}  // namespace

Layout layout_for(TensorType type) {
  switch (type) {
    case TensorType::Q8_0: return Layout::kQ8;
    case TensorType::Q4_0: return Layout::kQ4;
    case TensorType::Q4_1: return Layout::kQ4Min;
    case TensorType::Q5_0:
    case TensorType::Q5_1:
    case TensorType::Q5_K: return Layout::kQ5Min;
    case TensorType::Q2_K: return Layout::kQ2K;
    case TensorType::Q3_K: return Layout::kQ3K;
    case TensorType::Q4_K: return Layout::kQ4K;
    case TensorType::Q6_K: return Layout::kQ6K;
    case TensorType::IQ2_XXS:
    case TensorType::IQ3_S:
    case TensorType::IQ4_NL:
    case TensorType::IQ4_XS:
    case TensorType::MXFP4: return Layout::kTable4;
    case TensorType::F32:
    case TensorType::F16:
    case TensorType::BF16: break;
  }
  return Layout::kF16;
}

int strip_bytes(Layout layout, int col_tiles) {
  return with_tile(layout, [&](auto tag) { return decltype(tag)::Type::strip_bytes(col_tiles); });
}

void repack(Queue& queue, const FileRows& from, const Segment& to, int first_strip) {
  const Grid grid{dim3(ceil_div(from.count, kTileRows), ceil_div(to.col_tiles, kWarps)),
                  kWarps * kWarp};
  const int zero = is_quantised(from.type) ? levels_of(from.type).zero : 0;
  with_tile(to.layout, [&](auto tag) {
    queue.launch(repack_kernel<typename decltype(tag)::Type>, grid, from, to, first_strip, zero);
  });
}

void row_lengths(Queue& queue, const Segment& segment, float* lengths) {
  queue.launch(row_lengths_kernel, {dim3(segment.rows), 256}, segment, lengths);
}

void embed(Queue& queue, const Segment& table, const Token* tokens, const Token* chosen,
           float scale, Tensor out) {
  queue.launch(embed_kernel, {dim3(out.rows), 256}, table, tokens, chosen, scale, out);
}

}  // namespace tessera::gpu
