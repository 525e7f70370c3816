#include "kernels/sparse_attention/cpu/compressor.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <functional>
#include <numeric>
#include <vector>

#include "kernels/device/cpu/cpu_device.h"
#include "kernels/sparse_attention/pooling.h"
#include "kernels/speculative/draft_log.h"

namespace tessera::cpu {
namespace {

constexpr float kHalfMax = 65504;
constexpr int kGroupTokens = 32;  // Tokens whose scores are held at once.
constexpr int kTaskKeys = 256;

using Head = std::array<float, kLatentHeadSize>;

std::span<const float> values_of(Slice x, int row) {
  return {x.data + static_cast<size_t>(row) * x.stride, static_cast<size_t>(x.cols)};
}

std::span<float> values_of(Activations x, int row) {
  return {row_of({static_cast<float*>(x.data), x.rows, x.cols}, row), static_cast<size_t>(x.cols)};
}

const float* cos_sin_of(const float* cos_sin, int row) {
  return cos_sin + static_cast<size_t>(row) * kRopeColumns;
}

void fill_cos_sin(const float* frequencies, int position, float* cos_sin) {
  for (int column = 0; column < kRopeColumns; column += 2) {
    const float angle = static_cast<float>(position) * frequencies[column / 2];
    cos_sin[column] = std::cos(angle);
    cos_sin[column + 1] = std::sin(angle);
  }
}

void apply_rope(std::span<float> head, const float* cos_sin) {
  const std::span<float> tail = head.last(kRopeColumns);
  for (int i = 0; i < kRopeColumns; i += 2) {
    const float a = tail[i];
    const float b = tail[i + 1];
    tail[i] = a * cos_sin[i] - b * cos_sin[i + 1];
    tail[i + 1] = a * cos_sin[i + 1] + b * cos_sin[i];
  }
}

void score_keys_scalar(const IndexQuery& query, std::span<const uint16_t* const> keys,
                       float* scores) {
  for (const uint16_t* key : keys) {
    std::array<float, kMaxIndexHeads> dots{};
    for (int i = 0; i < kIndexHeadSize; ++i) {
      const float value = f16_to_float(key[i]);
      for (int head = 0; head < query.heads; ++head) dots[head] += query.columns[i][head] * value;
    }
    float score = 0;
    for (int head = 0; head < query.heads; ++head)
      score += query.weights[head] * std::max(dots[head], 0.0F);
    *scores++ = score;
  }
}

IndexQuery index_query(const Indexer& indexer, int row) {
  IndexQuery query{.heads = indexer.weights.cols};
  std::ranges::copy(values_of(indexer.weights, row), query.weights);
  const std::span<const float> heads = values_of(indexer.queries, row);
  for (size_t i = 0; i < heads.size(); ++i)
    query.columns[i % kIndexHeadSize][i / kIndexHeadSize] = heads[i];
  return query;
}

// Chooses the top-k rows. `ranks` is workspace, as long as `scores`.
void choose_top(std::span<const float> scores, std::span<uint32_t> ranks, std::span<int32_t> rows) {
  std::ranges::transform(scores, ranks.begin(), score_rank);
  const std::span<uint32_t> best = ranks.first(rows.size());
  std::nth_element(ranks.begin(), best.end() - 1, ranks.end(), std::greater{});
  const uint32_t cut = best.back();
  auto ties = std::ranges::count(best, cut);
  auto next = rows.begin();
  for (int32_t row = 0; next != rows.end(); ++row) {
    const uint32_t rank = score_rank(scores[row]);
    if (rank > cut || (rank == cut && ties-- > 0)) *next++ = row;
  }
}

class CpuCompressor {
 public:
  explicit CpuCompressor(CpuDevice& device)
      : context_(device.context()), kernels_(device.kernels()), simd_(device.uses_simd()) {}

  void run(const RopeTableOp& op) {
    const auto& [frequencies, batch, cos_sin] = op;
    context_.pool.run(cos_sin.rows, [&](int row, int /*thread*/) {
      fill_cos_sin(frequencies, own(batch).rows()[row].position, row_of(cos_sin, row));
    });
  }

  void run(const CacheKeysOp& op) {
    const auto& [inputs, batch] = op;
    const std::span<const PlacedSpan> spans = own(batch).spans();
    const auto pooling = static_cast<int>(spans.size() * inputs.compressions.size());
    context_.pool.run(pooling + inputs.row.rows, [&](int task, int /*thread*/) {
      if (task < pooling)
        compress(inputs.compressions[task / spans.size()], spans[task % spans.size()]);
      else
        cache_token(inputs, own(batch).rows()[task - pooling]);
    });
  }

  void run(const RopeQueriesOp& op) {
    context_.pool.run(op.inputs.heads.rows, [&](int row, int /*thread*/) {
      const float* cos_sin = cos_sin_of(op.inputs.cos_sin, row);
      for (int col = 0; col < op.inputs.heads.cols; col += kLatentHeadSize) {
        const auto head = values_of(op.inputs.queries, row).subspan(col, kLatentHeadSize);
        kernels_.normalise(values_of(op.inputs.heads, row).subspan(col, kLatentHeadSize),
                           {ones_.data(), op.inputs.eps}, head.data());
        apply_rope(head, cos_sin);
      }
      if (op.inputs.index_heads.cols == 0) return;
      const std::span<float> heads = values_of(op.inputs.index_queries, row);
      std::ranges::copy(values_of(op.inputs.index_heads, row), heads.begin());
      for (size_t col = 0; col < heads.size(); col += kIndexHeadSize)
        apply_rope(heads.subspan(col, kIndexHeadSize), cos_sin);
    });
  }

  void run(const SelectRowsOp& op) {
    const auto& [indexer, batch, rows, counts] = op;
    const std::span<const QueryTile> tokens = own(batch).rows();
    for (size_t first = 0; first < tokens.size(); first += kGroupTokens)
      select_group(indexer,
                   tokens.subspan(first, std::min<size_t>(kGroupTokens, tokens.size() - first)),
                   rows, counts);
  }

 private:
  void normalise(std::span<const float> x, Norm norm, float* out) const {
    if (norm.weight != nullptr)
      kernels_.normalise(x, norm, out);
    else
      std::memmove(out, x.data(), x.size_bytes());
  }

  void store_row(std::span<const float> x, Norm norm, const float* cos_sin, uint16_t* out) const {
    Head buffer;
    const std::span<float> row(buffer.data(), x.size());
    normalise(x, norm, row.data());
    apply_rope(row, cos_sin);
    for (float& value : row) value = std::clamp(value, -kHalfMax, kHalfMax);
    kernels_.to_f16(row, out);
  }

  void cache_token(const KeyInputs& inputs, const QueryTile& token) const {
    normalise(values_of(inputs.latent, token.row), inputs.latent_norm,
              values_of(inputs.normed_latent, token.row).data());
    const size_t page = token.span->window_pages[token.position / kPageTokens];
    store_row(values_of(inputs.row, token.row), inputs.row_norm,
              cos_sin_of(inputs.cos_sin, token.row),
              static_cast<uint16_t*>(inputs.window.keys) +
                  (page * kPageTokens + token.position % kPageTokens) * kLatentHeadSize);
  }

  void compress(const Compression& job, const PlacedSpan& span) const {
    const size_t bytes = job.compressor.state_bytes();
    auto checkpoint = span.checkpoints.begin();
    for (int token = 0; token < span.tokens; ++token) {
      void* state = state_to_update(job.state, span, token, bytes);
      if (checkpoint != span.checkpoints.end() && checkpoint->position == span.position + token)
        std::memcpy(state_in(job.state, checkpoint++->state_slot), state, bytes);
      for (int slot = 0; slot < job.compressor.open_rows(); ++slot)
        pool(job, span, token, state, slot);
    }
  }

  // Adds a token to the row in one slot of the state, and stores the row if that finishes it.
  void pool(const Compression& job, const PlacedSpan& span, int token, void* state,
            int slot) const {
    const Compressor& compressor = job.compressor;
    const int position = span.position + token;
    const int row = open_row(compressor, slot, position);
    const std::span<RunningSoftmax> columns(open_columns(compressor, state, slot),
                                            compressor.width);
    if (position == row_begin(compressor, row)) std::ranges::fill(columns, RunningSoftmax{});

    const int first = input_column(compressor, row, position);
    const auto values = values_of(job.values, span.row + token).subspan(first);
    const auto gates = values_of(job.gates, span.row + token).subspan(first);
    const float* bias =
        &compressor.bias[position % compressor.ratio * compressor.input_width() + first];
    for (size_t i = 0; i < columns.size(); ++i) columns[i].add(gates[i] + bias[i], values[i]);
    if (position + 1 < row_end(compressor, row)) return;

    Head means;
    std::ranges::transform(columns, means.begin(), &RunningSoftmax::mean);
    std::array<float, kRopeColumns> cos_sin;
    fill_cos_sin(compressor.frequencies, row * compressor.ratio, cos_sin.data());
    const CompressedRows rows(job.cache, compressor.ratio, compressor.width, span.pages.data());
    store_row({means.data(), columns.size()}, compressor.norm, cos_sin.data(), rows[row]);
  }

  void select_group(const Indexer& indexer, std::span<const QueryTile> tokens, int32_t* rows,
                    int32_t* counts) {
    const auto seen = [&](const QueryTile& token) { return token.end() / indexer.ratio; };
    const int most = seen(std::ranges::max(tokens, {}, seen));
    const auto count = static_cast<int>(tokens.size());
    if (most > indexer.top) {
      context_.ran(simd_ ? "index/simd" : "index/scalar");
      scores_.reserve(count, most);
      ranks_.resize(std::max(ranks_.size(), static_cast<size_t>(context_.pool.threads()) * most));
      context_.pool.run(count * ceil_div(most, kTaskKeys), [&](int task, int /*thread*/) {
        const QueryTile& token = tokens[task % count];
        const int first = task / count * kTaskKeys;
        if (seen(token) > std::max(indexer.top, first))
          score(indexer, token, first, std::min(kTaskKeys, seen(token) - first),
                scores_.of(task % count));
      });
    }
    context_.pool.run(count, [&](int task, int thread) {
      const size_t row = tokens[task].row;
      const size_t keys = seen(tokens[task]);
      counts[row] = std::min(seen(tokens[task]), indexer.top);
      const std::span<int32_t> chosen(rows + row * indexer.top, counts[row]);
      if (keys == chosen.size())
        std::iota(chosen.begin(), chosen.end(), 0);
      else
        choose_top({scores_.of(task), keys}, {&ranks_[static_cast<size_t>(thread) * most], keys},
                   chosen);
    });
  }

  void score(const Indexer& indexer, const QueryTile& token, int first, int count,
             float* scores) const {
    std::array<const uint16_t*, kTaskKeys> keys;
    const CompressedRows rows(indexer.cache, indexer.ratio, kIndexHeadSize,
                              token.span->pages.data());
    for (int i = 0; i < count; ++i) keys[i] = rows[first + i];
    (simd_ ? score_keys_simd : score_keys_scalar)(index_query(indexer, token.row),
                                                  std::span(keys).first(count), scores + first);
  }

  Context& context_;
  const KernelSet& kernels_;
  bool simd_;
  std::vector<float> ones_ = std::vector<float>(kLatentHeadSize, 1);
  Scratch scores_;
  std::vector<uint32_t> ranks_;
};

}  // namespace

template <>
void execute(CpuDevice& device, const RopeTableOp& op) {
  device.state<CpuCompressor>().run(op);
}

template <>
void execute(CpuDevice& device, const CacheKeysOp& op) {
  device.state<CpuCompressor>().run(op);
}

template <>
void execute(CpuDevice& device, const RopeQueriesOp& op) {
  device.state<CpuCompressor>().run(op);
}

template <>
void execute(CpuDevice& device, const SelectRowsOp& op) {
  device.state<CpuCompressor>().run(op);
}

}  // namespace tessera::cpu
