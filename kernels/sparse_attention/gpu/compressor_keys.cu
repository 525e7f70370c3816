// All that DeepSeek-V4 makes of its first projection, in one launch: compressed rows, the window's
// row and the latent's norm.
//
// Work      A block makes one row, and a thread two adjacent columns of it. A compressor has a
//           block for each slot of each span's state, which alone reads and writes that slot, and
//           one for each `ratio` tokens, for the rows that lie wholly within a span.
// Numerics  A column takes its tokens in order, in f32, wherever the spans are cut.
// Roofline  Bound by memory: 20 KB a token with both compressors of ratio 4.
#include "kernels/norm/gpu/norm.cuh"
#include "kernels/sparse_attention/gpu/compressor.h"
#include "kernels/sparse_attention/gpu/rope_pair.cuh"
#include "kernels/sparse_attention/pooling.h"
#include "kernels/speculative/draft_log.h"

namespace tessera::gpu {
namespace {

constexpr int kThreads = kLatentHeadSize / 2;

struct Compressions {
  Compression at[kMaxCompressions];
  int end_block[kMaxCompressions];
};

struct Columns {
  RunningSoftmax first, second;
};

GPU_INLINE int own_column() { return 2 * threadIdx.x; }

// A slice's rows need not be aligned.
GPU_INLINE float2 load_pair(const float* row) { return {row[own_column()], row[own_column() + 1]}; }

// Applies RMSNorm and RoPE to a row, and stores it. The constructor reads only weights.
class RowWriter {
 public:
  GPU_INLINE RowWriter(Norm norm, int width, uint16_t* out)
      : norm_(norm), width_(width), out_(out) {
    if (inside() && norm.weight != nullptr) weights_ = load_pair(norm.weight);
  }

  GPU_INLINE bool inside() const { return own_column() < width_; }
  GPU_INLINE bool rotates() const { return inside() && rope_pair() >= 0; }
  GPU_INLINE int rope_pair() const { return (own_column() - width_ + kRopeColumns) / 2; }

  GPU_INLINE void write(float2 pair, float2 rotation) const {
    const float squares = block_reduce(inside() ? fmaf(pair.x, pair.x, pair.y * pair.y) : 0, Sum{});
    const float gain = norm_.weight != nullptr ? rsqrtf(squares / width_ + norm_.eps) : 1;
    pair = {pair.x * gain * weights_.x, pair.y * gain * weights_.y};
    if (inside())
      store(out_ + own_column(), pack_saturated(rotates() ? rotated(pair, rotation) : pair));
  }

 private:
  Norm norm_;
  int width_;
  uint16_t* out_;
  float2 weights_{1, 1};
};

GPU_INLINE Columns& own_columns(const Compressor& compressor, void* state, int row) {
  RunningSoftmax* slot = open_columns(compressor, state, compressor.overlap ? row % 2 : 0);
  return reinterpret_cast<Columns*>(slot)[threadIdx.x];
}

// What earlier spans added to this thread's columns of a row.
GPU_INLINE Columns carried(const Compression& job, const SpanPlace& span, int row) {
  const Compressor& compressor = job.compressor;
  if (row_begin(compressor, row) >= span.position) return {};
  return own_columns(compressor, state_after(job.state, span, 0, compressor.state_bytes()), row);
}

// Adds the tokens in [from, end) to this thread's columns of a row, which may start among them.
GPU_INLINE Columns pool(const Compression& job, const SpanPlace& span, int row, Columns columns,
                        int from, int end) {
  constexpr int kAhead = 4;  // Tokens whose loads are in flight together.
  const Compressor& compressor = job.compressor;
  const int begin = row_begin(compressor, row);
  if (begin >= from) columns = {};
  for (int first = max(begin, from); first < end; first += kAhead) {
    float2 values[kAhead], gates[kAhead], biases[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const int position = min(first + i, end - 1);
      const size_t token = span.row + position - span.position;
      const int column = input_column(compressor, row, position);
      values[i] = load_pair(job.values.data + token * job.values.stride + column);
      gates[i] = load_pair(job.gates.data + token * job.gates.stride + column);
      biases[i] =
          load_pair(compressor.bias +
                    (position & (compressor.ratio - 1)) * compressor.input_width() + column);
    }
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (first + i >= end) break;
      columns.first.add(gates[i].x + biases[i].x, values[i].x);
      columns.second.add(gates[i].y + biases[i].y, values[i].y);
    }
  }
  return columns;
}

GPU_INLINE void finish(const Compression& job, const BatchView& batch, const SpanPlace& span,
                       int row) {
  const Compressor& compressor = job.compressor;
  const CompressedRows rows(job.cache, compressor.ratio, compressor.width,
                            batch.pages + span.page_table);
  const RowWriter writer(compressor.norm, compressor.width, rows[row]);
  float2 rotation{};
  if (writer.rotates())
    rotation = cos_sin_at(row * compressor.ratio, compressor.frequencies[writer.rope_pair()]);
  await_inputs();
  Columns columns;
  if (writer.inside())
    columns =
        pool(job, span, row, carried(job, span, row), span.position, row_end(compressor, row));
  writer.write({columns.first.mean(), columns.second.mean()}, rotation);
}

// Writes the checkpoints, the span's own state, and a snapshot for each draft.
GPU_INLINE void keep_state(const Compression& job, const BatchView& batch, const SpanPlace& span,
                           int slot) {
  const Compressor& compressor = job.compressor;
  if (own_column() >= compressor.width) return;
  Columns columns = carried(job, span, open_row(compressor, slot, span.position));
  int done = span.position;
  const auto keep = [&](int end, void* state) {
    const int row = open_row(compressor, slot, end);
    own_columns(compressor, state, row) = columns = pool(job, span, row, columns, done, end);
    done = end;
  };
  for (int i = span.first_checkpoint; i < span.end_checkpoint; ++i)
    keep(batch.checkpoints[i].position, state_in(job.state, batch.checkpoints[i].state_slot));
  for (int tokens = certain_tokens(span); tokens <= span.tokens; ++tokens)
    keep(span.position + tokens, state_after(job.state, span, tokens, compressor.state_bytes()));
}

GPU_INLINE void compress(const Compression& job, const BatchView& batch, int block) {
  const Compressor& compressor = job.compressor;
  const int slots = compressor.open_rows();
  const int inner = block - batch.span_count * slots;
  // Every whole block of a span has just one token whose row in the step is a multiple of ratio.
  const RowPlace token = batch.rows[max(inner, 0) * compressor.ratio];
  const SpanPlace span = batch.spans[inner < 0 ? block / slots : token.span];
  const int row = inner < 0 ? open_row(compressor, block % slots, span.position)
                            : token.position / compressor.ratio;
  const bool mine = inner < 0 || row >= span.position / compressor.ratio + slots;
  if (mine && row_end(compressor, row) <= span.position + span.tokens)
    finish(job, batch, span, row);
  await_inputs();
  if (inner < 0 && span.tokens > 0) keep_state(job, batch, span, block % slots);
}

GPU_INLINE void cache_window_row(const KeyInputs& in, RowPlace place, size_t token) {
  const size_t row = static_cast<size_t>(place.page) * kPageTokens + place.position % kPageTokens;
  const RowWriter writer(in.row_norm, kLatentHeadSize,
                         static_cast<uint16_t*>(in.window.keys) + row * kLatentHeadSize);
  await_inputs();
  float2 rotation{};
  if (writer.rotates())
    rotation = load<float2>(in.cos_sin + token * kRopeColumns + 2 * writer.rope_pair());
  writer.write(load_pair(in.row.data + token * in.row.stride), rotation);
}

GPU_INLINE void norm_latent(const KeyInputs& in, size_t token, const HalfRows& out) {
  RowNorm norm(in.latent_norm, in.latent.cols);
  await_inputs();
  const auto four = [&](int i) {
    const int col = 4 * (i * kThreads + threadIdx.x);
    const float* from = in.latent.data + token * in.latent.stride + col;
    return col < in.latent.cols ? float4{from[0], from[1], from[2], from[3]} : float4{0, 0, 0, 0};
  };
  const float row_scale = norm.apply(four, four, out.row(token), out.stride);
  if (threadIdx.x == 0) out.row_scales[token] = row_scale;
}

__global__ void __launch_bounds__(kThreads)
    keys_kernel(KeyInputs in, Compressions jobs, BatchView batch, HalfRows latent) {
  static_assert(kMaxCompressions == 2);
  start_next_kernel();
  const int block = blockIdx.x;
  const int plain = block - jobs.end_block[1];
  if (plain < 0) {
    const bool second = block >= jobs.end_block[0];
    const Compression job = jobs.at[second];
    compress(job, batch, second ? block - jobs.end_block[0] : block);
  } else if (plain % 2 == 0) {
    cache_window_row(in, batch.rows[plain / 2], plain / 2);
  } else {
    norm_latent(in, plain / 2, latent);
  }
}

}  // namespace

void cache_keys(Stream& stream, const KeyInputs& in, const BatchView& batch) {
  Compressions jobs{};
  int blocks = 0;
  for (size_t i = 0; i < kMaxCompressions; ++i) {
    if (i < in.compressions.size()) {
      const Compressor& compressor = (jobs.at[i] = in.compressions[i]).compressor;
      blocks += batch.span_count * compressor.open_rows() + ceil_div(in.row.rows, compressor.ratio);
    }
    jobs.end_block[i] = blocks;
  }
  stream.launch(keys_kernel, {dim3(blocks + 2 * in.row.rows), kThreads}, in, jobs, batch,
                HalfRows::of(in.normed_latent));
}

}  // namespace tessera::gpu
